"""`python -m benchmarks [section ...]` prints each section's table."""

import argparse
import platform

import arviz
import jax

from benchmarks import calls, regression, scaling

SECTIONS = {
    "first": regression.first_answer,
    "repeat": regression.repeat_fits,
    "sampler": regression.compiled_sampler,
    "coverage": regression.coverage_study,
    "gumbel": calls.gumbel,
    "closed": calls.closed_forms,
    "reading": calls.reading_results,
    "digits": calls.digits,
    "import": calls.importing,
    "others": calls.other_calls,
    "scaling": scaling.growth,
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; all by default")
chosen = parser.parse_args().sections or SECTIONS
print(f"Python {platform.python_version()}, jax {jax.__version__}, ArviZ {arviz.__version__}")
for name in chosen:
    print(f"\n{name}: {SECTIONS[name].__doc__}")
    for row in SECTIONS[name]():
        print(
            "  " + " | ".join(f"{x:,.3g}" if isinstance(x, float) else str(x) for x in row),
            flush=True,
        )
