"""`bench run`: measurement of all cases on all devices, with a resumable journal."""
