"""The device inventory: its schema, and loading and editing inventory.yaml."""

from devices.inventory.editor import add_device
from devices.inventory.loader import Inventory, load_inventory
from devices.inventory.schema import INVENTORY_FILE_NAMES, LOCAL_DEVICE_NAME, Device

__all__ = ["INVENTORY_FILE_NAMES", "LOCAL_DEVICE_NAME", "Device", "Inventory", "add_device", "load_inventory"]
