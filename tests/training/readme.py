"""The README's two training loops, read from it and run with what a test must change."""

import re
from pathlib import Path

import torch

README = (Path(__file__).parents[2] / "README.md").read_text()
CHAT_LOOP, DRAWING_LOOP = (
    block for block in re.findall(r"```python\n(.*?)```", README, re.S) if "for batch in" in block
)


def run_loop(code, model_name, wrap, new_loader, after_backward):
    """Run a loop, and return its variables.

    `wrap(model)` comes before the optimizer, as the README says to add it. `new_loader` gets the
    README's own keyword arguments. `after_backward(variables)` is called before the optimizer's
    step, which is taken if it returns "step"; "stop" leaves the loop.
    """
    changes = {
        "optimizer = ": "model = wrap(model)\noptimizer = ",
        "loader = Loader(": "loader = new_loader(",
        "    optimizer.step()\n": (
            '    action = after_backward(globals())\n    if action == "stop":\n        break\n'
            '    if action != "step":\n        continue\n    optimizer.step()\n'
        ),
    }
    for old, new in changes.items():
        assert code.count(old) == 1, old
        code = code.replace(old, new)
    code = code.replace("HuggingFaceTB/SmolVLM-256M-Instruct", str(model_name))
    variables = {
        # The second loop goes on from the first.
        "torch": torch,
        "device": "cpu",
        "wrap": wrap,
        "new_loader": lambda _, **arguments: new_loader(**arguments),
        "after_backward": after_backward,
    }
    torch.manual_seed(0)
    exec(code, variables)
    return variables
