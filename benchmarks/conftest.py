"""`pytest benchmarks`: every row times all of its sides in turn, in one run, on the GPU if there is one."""

from refseg_fast.cli import keep_memory_warm

# For every side alike, and before torch allocates anything.
keep_memory_warm()

import pytest  # noqa: E402

from benchmarks import measure, report  # noqa: E402

ROWS = []


def pytest_addoption(parser):
    parser.addoption(
        "--compiled-models", action="store_true", help="also time the compiled reference models (slow)"
    )


@pytest.fixture
def compare(benchmark):
    """Times `sides`, a dict from name to function with "ours" among them, and adds a row to the report."""

    def run(section, work, sides, *, rounds=15, **details):
        row = {
            "section": section,
            "work": work,
            "seconds": measure.interleaved(benchmark, sides, rounds),
        } | details
        benchmark.extra_info.update(row)
        ROWS.append(row)
        return row

    return run


@pytest.hookimpl(tryfirst=True)
def pytest_terminal_summary(config):
    # pytest-benchmark's own table has our side alone. Its --benchmark-json and --benchmark-save still work.
    if ROWS:
        config._benchmarksession.quiet = True


def pytest_unconfigure(config):
    if ROWS:
        print(report.save(ROWS, config.rootpath / "benchmarks" / "results"))
