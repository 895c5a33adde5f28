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
    README's own keyword arguments. `after_backward(variables)` takes the place of the optimizer's
    two lines, and leaves the loop by returning "stop".
    """
    changes = {
        "optimizer = ": "model = wrap(model)\noptimizer = ",
        "loader = Loader(": "loader = new_loader(",
        "    optimizer.step()\n    optimizer.zero_grad()\n": (
            '    if after_backward(globals()) == "stop":\n        break\n'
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
