"""`bench sweep`: the IoTNet paper's search for a network within a budget (its section 2.1)."""
