"""Scripts on Trainer, Lightning and Accelerate end with the bits of the unmodified ones."""

import pytest

from tests.harness import USER_CODE
from tests.helpers.scripts import unmodified

FILE = USER_CODE / "frameworks.py"
CASES = [
    ("accelerated workers=1 precision=bf16", 1),
    ("accelerated stream=True", 1),
    ("accelerated", 2),
    ("accelerated stream=True", 2),
    ("hugging_face forgets=True eval_on_start=True", 1),
    ("hugging_face workers=1", 1),
    ("hugging_face kind=stream", 1),
    ("hugging_face kind=seq2seq", 1),
    ("hugging_face kind=sft", 1),
    ("hugging_face", 2),
    ("lightning", 1),
    ("lightning manual=True data=pair workers=1", 1),
    ("lightning data=stream accumulate_grad_batches=2", 1),
    ("lightning data=module reload_dataloaders_every_n_epochs=1", 2),
    ("lightning fsdp=True", 2),
]


@pytest.mark.parametrize(("arguments", "ranks"), CASES)
def test_a_framework_keeps_the_promise(make_script, arguments, ranks):
    script = make_script(arguments, file=FILE.name)
    expected = unmodified(script.arguments, ranks if ranks > 1 else None, FILE)
    script.assert_survives(
        expected, f"cluster.ranks_per_node={ranks}", "recovery.max_restarts=1", lives="1,2,2"
    )
