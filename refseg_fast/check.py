"""python -m refseg_fast.check"""

from refseg_fast import cli
from refseg_fast.commands.check import main

if __name__ == "__main__":
    cli.run(main, memory_remedy="free some of the card's memory")
