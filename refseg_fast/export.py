"""python -m refseg_fast.export"""

from refseg_fast import cli
from refseg_fast.commands.export import main

if __name__ == "__main__":
    cli.run(main, memory_remedy="export on a machine with more memory")
