"""Time sa_rl and the fastest comparable libraries, and print Markdown tables.

    pip install -e ".[bench]"
    python experiments/benchmarks/speed.py [SECTION ...]

Each time is the minimum of three wall-clock times after compilation, in float64 on every core.
sa_rl is timed through its public interface, construction included. `planning.py` times `solve`.
"""

import argparse

import compiled_runs  # noqa: F401  (Importing these registers their sections.)
import live_runs  # noqa: F401
import whole_jobs  # noqa: F401
from timing import SECTIONS, format_cell


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; all by default")
    for name in parser.parse_args().sections or SECTIONS:
        if name not in SECTIONS:
            parser.error(f"{name} is not one of {', '.join(SECTIONS)}")
        header, rows = SECTIONS[name]
        print(f"\n## {name}\n\n| {header} |\n{'|---' * (header.count('|') + 1)}|")
        for row in rows():
            print(f"| {' | '.join(map(format_cell, row))} |", flush=True)


if __name__ == "__main__":
    main()
