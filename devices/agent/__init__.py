"""The only code that runs on a device. It must run on Python 3.9 and import its siblings relatively."""
