import re
import subprocess
import sys
from pathlib import Path

import pytest

from devices.errors import InventoryError
from devices.inventory import Device, add_device, load_inventory
from devices.inventory.schema import DEVICE_KEYS
from devices.inventory.yaml_file import MAX_EXPANDED_NODES, MAX_FILE_BYTES
from tests.support import ROOT

PI_DEVICE = Device("pi3", ssh="pi@box", port=2222)
VALID_INVENTORY = "devices:\n  pi3:\n    ssh: pi@box\n    port: 2222\n"
ENTRY_PREFIX = "devices:\n  pi3:\n    ssh: pi@box\n    "


@pytest.fixture(autouse=True)
def isolated_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))


def write_inventory(text, name="inventory.yaml"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return Path(name)


def get_load_error(text):
    with pytest.raises(InventoryError) as error_info:
        load_inventory(write_inventory(text))
    assert "\n" not in str(error_info.value)
    return str(error_info.value)


def test_local_device_needs_no_inventory_file():
    assert load_inventory(None).select_devices(["pc"]) == [Device("pc")]
    with pytest.raises(InventoryError, match="bench devices add"):
        load_inventory(None).select_devices(["pi3"])


def test_example_loads_and_every_key_is_documented():
    assert load_inventory(ROOT / "inventory.yaml").devices["pi3"].ssh == "pi@raspberrypi.local"
    for key in DEVICE_KEYS:
        assert key in (ROOT / "inventory.yaml").read_text()
        assert f"| `{key}` |" in (ROOT / "docs/ssh.md").read_text()


def test_loading_does_not_import_paramiko():
    code = "import sys, devices.inventory; devices.inventory.load_inventory(); print('paramiko' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True) == "False\n"


def test_yml_extension_works_and_both_extensions_are_ambiguous():
    write_inventory(VALID_INVENTORY, "inventory.yml")
    assert load_inventory(None).select_devices(["pi3"]) == [PI_DEVICE]
    write_inventory(VALID_INVENTORY)
    with pytest.raises(InventoryError, match="both"):
        load_inventory(None)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + VALID_INVENTORY,
        "\ufeff# mine\r\n" + VALID_INVENTORY.replace("\n", "\r\n"),
        "---\n" + VALID_INVENTORY.replace("\n", "  \n\n").rstrip(),
        VALID_INVENTORY.replace("2222", '"2222"'),
        VALID_INVENTORY.replace("2222", "02222"),
        VALID_INVENTORY.replace(" ", "\xa0"),
        VALID_INVENTORY.replace(": ", ":\xa0"),
        VALID_INVENTORY.replace("\n", "\xa0# comment\n"),
        "Devices:\n  pi3:\n    SSH: pi@box\n    Port: 2222\n    label:\n",
        "devices:\n  pc:\n  pi3:\n    ssh: pi@box:2222\n",
        "devices: {pi3: {ssh: 'ssh://pi@box:2222', port: 2222}}",
        "devices:\n  a: &lab {ssh: other, port: 2222}\n  pi3:\n    <<: *lab\n    ssh: pi@box\n",
    ],
)
def test_formatting_variants_give_same_devices(text):
    assert load_inventory(write_inventory(text)).select_devices(["pi3", "pc"]) == [PI_DEVICE, Device("pc")]


def test_names_and_values_keep_source_text():
    devices = load_inventory(
        write_inventory("devices:\n  no: {label: 3.10}\n  3: {label: off, workdir: ~}\n  010: {}\n")
    ).devices
    assert list(devices.values())[1:] == [
        Device("no", label="3.10"),
        Device("3", label="off", workdir="~"),
        Device("010"),
    ]


@pytest.mark.parametrize(
    ("destination", "ssh", "port"),
    [("me@corp@box", "me@corp@box", None), ("pi@[::1]:22", "pi@::1", 22), ("fe80::1%eth0", "fe80::1%eth0", None)],
)
def test_domain_user_and_ipv6_addresses_are_parsed(destination, ssh, port):
    assert load_inventory(write_inventory(f"devices:\n  a:\n    ssh: {destination}\n")).devices["a"] == Device(
        "a", ssh, port
    )


def test_local_paths_are_resolved_and_device_paths_are_unchanged(tmp_path):
    keys = "IdentityFile: my key\n    known-hosts: ~/kh\n    python: ~/v/python\n    providers: A, B\n    threads: '4'"
    assert load_inventory(write_inventory(ENTRY_PREFIX + keys, "lab/i.yaml")).devices["pi3"] == Device(
        "pi3",
        ssh="pi@box",
        identity_file=tmp_path / "lab/my key",
        known_hosts=tmp_path / "home/kh",
        python="~/v/python",
        providers=("A", "B"),
        threads=4,
    )


def test_inventory_can_override_local_device():
    assert load_inventory(write_inventory("devices:\n  pc: {threads: 1}\n")).select_devices(["pc"]) == [
        Device("pc", threads=1)
    ]


def test_selection_removes_duplicates_and_suggests_closest_name():
    inventory = load_inventory(write_inventory(VALID_INVENTORY))
    assert inventory.select_devices(["pi3", "pc", "pi3"]) == [PI_DEVICE, Device("pc")]
    with pytest.raises(InventoryError, match=r"inventory.yaml: no device 'PI4'. Did you mean 'pi3'"):
        inventory.select_devices(["PI4"])


@pytest.mark.parametrize(
    ("text", "line", "expected_message"),
    [
        (ENTRY_PREFIX + "identiy_file: k", 4, "Did you mean 'identity_file'"),
        (ENTRY_PREFIX + "hostname: box", 4, "Did you mean 'ssh'"),
        (ENTRY_PREFIX + "SSH: other", 4, "already on line 3"),
        (VALID_INVENTORY + "  pi3:\n    ssh: other\n", 5, "already on line 2"),
        (VALID_INVENTORY + "devices:\n", 5, "already on line 1"),
        ("devices:\n\tpi3:\n\t\tssh: box\n", 2, "tab"),
        (ENTRY_PREFIX + "port:\t22", 4, "tab"),
        (ENTRY_PREFIX + "port: 70000", 4, "1 to 65535"),
        (ENTRY_PREFIX + "port: 22.5", 4, "1 to 65535"),
        (ENTRY_PREFIX + "threads: 0", 4, "integer"),
        (ENTRY_PREFIX + "label: [a]", 4, "single value"),
        (ENTRY_PREFIX + 'label: "open\n    port: 22\n', 4, "not valid YAML"),
        (ENTRY_PREFIX + "port:22\n    label: a\n", 4, "space after each colon"),
        (ENTRY_PREFIX + "label: \0", 4, "control character"),
        (VALID_INVENTORY.replace("box", "box:22"), 4, "differs"),
        ("devices:\n  pi3:\n    ssh:\n", 3, "is empty"),
        ("devices:\n  pi3:\n    ssh: null\n", 3, "is empty"),
        ("devices:\n  pi3:\n    ssh: ' '\n", 3, "user@host"),
        ("devices:\n  pi3:\n", 2, "is empty"),
        ("devices:\n  pi3:\n    port: 22\n", 3, "no `ssh`"),
        ("devices:\n  pi3: {}\n  ssh: box\n", 3, "Indent it"),
        ("devices:\n  pi3: pi@box\n", 2, "indented"),
        ("devices:\n  - pi3\n", 2, "no dash"),
        ("devices:\n  a,b: {}\n", 2, "commas"),
        ("pi3:\n  ssh: box\n", 1, "starts with `devices:`"),
        (VALID_INVENTORY.encode("utf-16"), 1, "UTF-8"),
    ],
)
def test_invalid_inventory_error_has_line_number_and_cause(text, line, expected_message):
    message = get_load_error(text)
    assert message.startswith(f"inventory.yaml:{line}: ")
    assert expected_message in message


@pytest.mark.parametrize("ssh", ["-oProxyCommand=id", "pi@-v", "$(id)@box", "pi@`id`", "a;b", "box -p 22", 'a"b', "@b"])
def test_address_with_options_or_metacharacters_is_rejected(ssh):
    assert get_load_error(f"devices:\n  a:\n    ssh: '{ssh}'\n").startswith("inventory.yaml:3: `ssh` must be user@host")


@pytest.mark.parametrize(
    "line",
    [
        "password: hunter2",
        "Passphrase: hunter2",
        "ssh_pass: hunter2",
        "password: *hunter2",
        "password: 'hunter2",
        "password: @hunter2: x",
        "password:hunter2",
        "\tpassword: hunter2",
    ],
)
def test_password_key_is_rejected_without_disclosing_value(line):
    message = get_load_error(ENTRY_PREFIX + line + "\n")
    assert message.startswith("inventory.yaml:4: ")
    assert "EDGE_BENCH_SSH_PASSWORD" in message
    assert "hunter2" not in message


@pytest.mark.parametrize("entry", ["{ssh: 'pi:hunter2@box'}", "{pasword: *hunter2}", "{pasword:hunter2}", "hunter2"])
def test_password_in_malformed_entry_is_not_disclosed(entry):
    assert "hunter2" not in get_load_error(f"devices:\n  a: {entry}\n")


def test_oversized_deeply_nested_and_missing_files_are_rejected():
    assert "too large" in get_load_error("#" * (MAX_FILE_BYTES + 1))
    assert "nested too deeply" in get_load_error("devices: " + "[" * 1000)
    with pytest.raises(InventoryError, match=r"absent\.yaml: cannot read"):
        load_inventory(Path("absent.yaml"))


@pytest.mark.parametrize(
    ("original_text", "expected_text"),
    [
        ("", VALID_INVENTORY),
        ("# mine", "# mine\n" + VALID_INVENTORY),
        ("devices:\n", VALID_INVENTORY),
        ("devices: {}  # none yet\n", VALID_INVENTORY.replace("devices:", "devices:  # none yet")),
        ("devices: {pc: {}}\n", "devices: {pc: {}, pi3: {ssh: pi@box, port: 2222}}\n"),
        (
            "\ufeffdevices:\r\n    pc: {}  # desk\r\n# end",
            "\ufeffdevices:\r\n    pc: {}  # desk\r\n# end\r\n"
            "    pi3:\r\n        ssh: pi@box\r\n        port: 2222\r\n",
        ),
    ],
)
def test_add_device_preserves_comments_layout_and_line_endings(original_text, expected_text):
    add_device(write_inventory(original_text), PI_DEVICE)
    assert Path("inventory.yaml").read_bytes() == expected_text.encode()


def test_added_device_round_trips(tmp_path):
    device = Device("no", "box", 22, tmp_path / "a 'k' $(id)", Path("/kh"), None, "~/p", "#: x", 2, ("A", "B"), "null")
    path = add_device(None, device)
    assert load_inventory(None).select_devices(["no"]) == [device]
    assert str(tmp_path) not in path.read_text()


def test_add_device_preserves_symlink_and_file_mode():
    target_path = write_inventory("devices:\n", "real.yaml")
    target_path.chmod(0o600)
    Path("inventory.yaml").symlink_to(target_path)
    add_device(None, PI_DEVICE)
    assert (target_path.read_text(), target_path.stat().st_mode & 0o777) == (VALID_INVENTORY, 0o600)


@pytest.mark.parametrize(
    ("original_text", "device", "expected_message"),
    [
        (VALID_INVENTORY, Device("pi3", "other"), "already has"),
        (VALID_INVENTORY, Device("new", "$(id)"), "cannot add 'new': `ssh` must be"),
        (VALID_INVENTORY + "...\n", Device("new", "box"), "manually"),
        ("devices: [", PI_DEVICE, "not valid YAML"),
    ],
)
def test_failed_add_device_leaves_file_unchanged(original_text, device, expected_message, tmp_path):
    with pytest.raises(InventoryError, match=expected_message):
        add_device(write_inventory(original_text), device)
    assert [path.read_text() for path in tmp_path.iterdir()] == [original_text]


def create_nested_aliases(level_template, depth):
    """Return an inventory of `depth` + 1 devices, in which every device references the previous one ten times."""
    lines = ["devices:", "  d0: &d0 {threads: 1}"]
    for level in range(1, depth + 1):
        lines.append(f"  d{level}: &d{level} " + level_template % ", ".join([f"*d{level - 1}"] * 10))
    return "\n".join(lines)


@pytest.mark.parametrize(
    "text",
    [
        create_nested_aliases("{<<: [%s]}", depth=6),
        create_nested_aliases("{providers: [%s]}", depth=6),
        "devices: &a\n  <<: *a\n",
    ],
    ids=["merge keys", "aliases", "cycle"],
)
def test_expansion_past_node_limit_is_rejected(text):
    message = get_load_error(text)
    assert re.match(rf"inventory\.yaml:\d+: aliases expand to over {MAX_EXPANDED_NODES:,} values", message)


def test_nested_merge_keys_below_node_limit_are_expanded():
    inventory = load_inventory(write_inventory(create_nested_aliases("{<<: [%s]}", depth=3)))
    assert inventory.devices["d3"] == Device("d3", threads=1)


def test_no_break_space_inside_value_is_preserved():
    assert load_inventory(write_inventory(ENTRY_PREFIX + "label:\xa0Pi\xa03")).devices["pi3"].label == "Pi\xa03"
