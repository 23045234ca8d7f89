"""`pytest benchmarks`: every row times all of its sides in turn, in one run, on the GPU if there is one.

With pytest-xdist, rows are built and compiled side by side, and each is then timed alone.
"""

from refseg_fast.cli import keep_memory_warm

# For every side alike, and before torch allocates anything.
keep_memory_warm()

import fcntl  # noqa: E402
import json  # noqa: E402
import statistics  # noqa: E402
from pathlib import Path  # noqa: E402

import pytest  # noqa: E402
import torch  # noqa: E402

from benchmarks import measure, report  # noqa: E402


def pytest_addoption(parser):
    parser.addoption("--compiled-models", action="store_true", help="also time every compiled peer (slow)")
    parser.addoption(
        "--results", type=Path, default=Path(__file__).parent / "results", help="a folder for them"
    )


def rows_file(config):
    """Each row is added as soon as it is timed, so a run that is cut short keeps what it has."""
    return config.getoption("--results") / "rows.jsonl"


def pytest_configure(config):
    if not hasattr(config, "workerinput"):
        rows_file(config).parent.mkdir(parents=True, exist_ok=True)
        rows_file(config).write_text("")


def pytest_runtest_setup(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    if parameters.get("dtype") == torch.bfloat16 and not measure.has_bfloat16(measure.DEVICE):
        # The peers would emulate it, far more slowly than the float32 that a user would choose.
        pytest.skip("this processor has no bfloat16 instructions")


@pytest.fixture
def compare(benchmark, request):
    """Times `sides`, a dict from name to function with "ours" among them, and adds a row to the report."""

    def run(section, work, sides, *, rounds=15, replayed=False, **details):
        """With `replayed`, a GPU also gets a row of the same work by graph replay."""
        fcntl.flock(file, fcntl.LOCK_EX)
        place = {"place": request.session.items.index(request.node), "work": work}
        times = measure.interleaved(benchmark, sides, rounds)
        seconds = {side: statistics.median(own) for side, own in times.items()}
        row = place | {"section": section, "seconds": seconds, "rounds": times} | details
        benchmark.extra_info.update(row)
        if replayed and measure.DEVICE.type == "cuda":
            # The targets are set there, as the clock times the host.
            print(
                json.dumps(place | {key: row[key] for key in ("section", "seconds")}), file=file, flush=True
            )
            del row["rounds"]
            row |= {"section": f"{section}, by graph replay", "seconds": measure.replayed(sides)}
        print(json.dumps(row), file=file, flush=True)
        return row

    with rows_file(request.config).open("a") as file:
        fcntl.flock(file, fcntl.LOCK_SH)
        yield run


@pytest.hookimpl(tryfirst=True)
def pytest_terminal_summary(config):
    # pytest-benchmark's own table has our side alone. Its --benchmark-json and --benchmark-save still work.
    config._benchmarksession.quiet = True


def pytest_unconfigure(config):
    if not hasattr(config, "workerinput") and (lines := rows_file(config).read_text().splitlines()):
        rows = sorted(map(json.loads, lines), key=lambda row: row["place"])
        print(report.save(rows, rows_file(config).parent))
