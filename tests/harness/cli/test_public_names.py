"""Command, argument and option names are public, so a rename must fail here."""

import typer

from harness.cli import app

PARAMETERS_BY_COMMAND = {
    "run": (
        "[MODEL]... --batch --data --device --force --format --input --inventory --max-time --out --power "
        "--published --reference --resume --runtime --shape --suite --sustained --threads --wait --weights"
    ),
    "report": (
        "[RESULTS]... --caption --columns --device --force --format --label --model --notes --out --published "
        "--reference --runtime --sort"
    ),
    "compare": "[RESULTS]... --all-pairs --by --chart --device --force --out --size",
    "trend": "[RESULTS]... --force --out --size",
    "models": "[MODEL]... --format --input --shape --suite --weights",
    "export": "MODEL --batch --force --input --out --runtime --shape --suite --weights",
    "profile": (
        "MODEL --batch --device --force --format --input --inventory --max-time --out --runtime --shape "
        "--suite --threads --top --trace --wait --weights"
    ),
    "baseline": "[MODEL]... --batch --force --input --out --runtime --shape --suite --threads --weights",
    "check": (
        "OLD NEW --allow-changes --batch --device --force --format --input --inventory --max-memory --max-ms "
        "--max-time --old-runtime --out --runtime --save --shape --suite --threads --threshold --wait --weights"
    ),
    "tune": (
        "MODEL --batch --data --device --force --goal --input --int8 --inventory --max-memory --max-time "
        "--out --runtime --shape --suite --threads --wait --weights"
    ),
    "train": "MODEL --batch --data --epochs --flip --float32 --no-flip --out --rate --resume --seed --weights",
    "sweep": (
        "--batch --blocks --data --dataset --device --epochs --family --flops --format --groups --inventory "
        "--keep --latency --list --max-time --out --resume --short-epochs --threads --wait --width"
    ),
    "index": "MODEL --data --force --out --shape --split --weights",
    "search": (
        "IMAGE --device --force --format --index --inventory --model --narrow --out --runtime --shape --size "
        "--threads --top --wait --weights"
    ),
    "cache": "",
    "cache clean": "",
    "devices": "--device --inventory",
    "devices add": (
        "NAME SSH --fingerprint --identity-file --inventory --known-hosts --port --python --ssh-config --workdir"
    ),
    "devices trust": "NAME --fingerprint --inventory",
    "devices clean": "NAME... --inventory --wait",
}


def iterate_commands(group, prefix=""):
    for name, command in getattr(group, "commands", {}).items():
        yield prefix + name, command
        yield from iterate_commands(command, f"{prefix}{name} ")


def format_parameters(command):
    """Return the arguments of `command` in order, followed by its sorted options."""
    arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
    options = [parameter for parameter in command.params if parameter.param_type_name == "option"]
    option_names = sorted(name for option in options for name in (*option.opts, *option.secondary_opts))
    return " ".join([*(argument.metavar or argument.name.upper() for argument in arguments), *option_names])


def test_command_and_parameter_names_are_unchanged():
    commands = iterate_commands(typer.main.get_command(app))
    assert {name: format_parameters(command) for name, command in commands} == PARAMETERS_BY_COMMAND
