"""Compile each recipe for the devices that it names, and give the time and the memory that this took."""

import json
import os
import re
import shlex
import subprocess
import sys
import time

from benchmarks.options import Parser
from benchmarks.output import GIB, describe_hardware, print_headings, print_row
from benchmarks.peers import REPOSITORY
from benchmarks.watch import HEADWAY_COMMAND, high_water

RECIPES = {path.stem: path for path in sorted((REPOSITORY / "examples" / "recipes").glob("*.toml"))}


def compile_recipe(name: str) -> bool:
    """Prints a row of the table. It passes if the step compiles, and lowers for every platform."""
    (arguments,) = re.findall(r"headway plan (.*)", RECIPES[name].read_text())
    command = [*HEADWAY_COMMAND, "plan", *shlex.split(arguments), "--compile", "--json"]
    started = time.monotonic()
    with subprocess.Popen(command, cwd=REPOSITORY, stdout=subprocess.PIPE) as process:
        output, usage = process.stdout.read(), os.wait4(process.pid, 0)[2]
    if not output:
        print_row(name, "failed", *[""] * 4)
        return False
    plan = json.loads(output)
    found = plan["compiled"]
    print_row(
        name,
        f"{plan['devices']:,}",
        f"{time.monotonic() - started:.0f} s",
        f"{high_water(usage) / GIB:.1f}",
        ", ".join(each["name"] for each in found["surprises"]) or "none",
        "; ".join(f"{each['platform']}: {each['message']}" for each in found["errors"]) or "none",
    )
    return not found["errors"]


def main() -> None:
    parser = Parser("recipes", __doc__)
    parser.add_argument("--only", nargs="+", choices=RECIPES, default=RECIPES)
    names = parser.parse_args().only
    print(f"Hardware: {describe_hardware()}")
    print_headings("Recipe", "Devices", "Time", "Peak GiB", "Surprises", "Errors")
    passed = [compile_recipe(name) for name in names]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
