# The machines that `bench run --device NAME` can use. docs/ssh.md explains every key.
devices:
  pc: {}                       # no ssh key: this machine
  pi3:
    ssh: pi@raspberrypi.local  # or an alias from the SSH configuration
    # optional: port, identity_file, known_hosts, ssh_config, python, workdir, threads, providers, label,
    # power_command, power_command_on, power_covers
