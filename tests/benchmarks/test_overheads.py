import input_pipeline
from benchmarks import overheads
from dct_flax.commands import COMMANDS
from dct_flax.commands.parsing import parse


def test_every_command_and_public_function_is_timed():
    assert {case.name for case in overheads.COMMANDS} == {*COMMANDS, "--help"}
    functions = {name for name in input_pipeline.__all__ if name.islower()}
    assert functions <= {case.name for case in overheads.FUNCTIONS}


def test_its_command_lines_parse():
    for case in (*overheads.COMMANDS[1:], *overheads.PRETRAINED):
        for size in case.sizes.values():
            command, _ = parse(case.line.format(size=size, out="out").split())
            assert command.__name__.endswith(case.name.partition(",")[0])
