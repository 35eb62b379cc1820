"""Every argument and flag of compare, check, capture, explain and search, each once."""

from dataclasses import dataclass
from inspect import Parameter
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

_MODEL = (
    "A .py file, folder or module (file.py:Name or 'module:Name(1, b=2)' picks one), "
    "a capture, or an .onnx, .pt2 or Paddle .json file."
)
_ALL, _JUDGING, _REPORTING = "compare check capture explain search", "compare check", "compare check explain search"
_TRAINING, _RUNNING = "compare check capture", "compare check capture explain"


@dataclass(frozen=True)
class Flag:
    commands: str
    spelling: str
    """As in the help: `A`, `--train` or `--steps N`."""
    kind: Any
    help: str
    required: bool = False

    @property
    def key(self) -> str:
        """What a suite file calls it."""
        return self.spelling.split()[0].removeprefix("--").lower()

    @property
    def positional(self) -> bool:
        return not self.spelling.startswith("--")

    @property
    def parameter(self) -> Parameter:
        flag, _, metavar = self.spelling.partition(" ")
        info = (
            Argument(metavar=flag, help=self.help)
            if self.positional
            else Option(flag, metavar=metavar or None, help=self.help)
        )
        default = Parameter.empty if self.required or self.positional else False if self.kind is bool else None
        kind = self.kind | None if default is None else self.kind
        name = self.key.replace("-", "_")
        return Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, info])


# fmt: off
_FLAGS = (
    Flag("compare", "A", str, _MODEL),
    Flag("compare", "B", str, "The other model. A job's ranks, two series or two reprod_log files work too."),
    Flag("check capture explain", "MODEL", str, _MODEL),
    Flag("search", "MODEL", str, "paddle, torch, or a model's .py file, folder or module."),
    Flag("search", "--minutes N", float, "How long to search. Default: 10, or as long as --rounds takes."),
    Flag("search", "--rounds N", int, "Stop once each function has had N turns."),
    Flag("capture", "--output DIR", Path, "A new folder, or an earlier capture to replace.", required=True),
    Flag("explain", "--observed FILE", Path, "The recorded output: a .npy, .npz, .safetensors or reprod_log file.",
         required=True),
    Flag(_ALL, "--input [NAME=]FILE", list[str],
         "A .npy, .npz, .safetensors, .pt, .pdtensor, PNG or JPEG file. Repeat it, in order."),
    Flag(_JUDGING, "--each-input FILE|DIR|'PATTERN'", list[str],
         "Run once on each of these files, and give one report. Any --input follows as further arguments."),
    Flag(_ALL, "--random-input [NAME=]SHAPE[:DTYPE[:LOW..HIGH]]", list[str],
         "A seeded input, as in 8x3x224x224 or 2x16:int64:0..999. These follow the --input files."),
    Flag(_ALL, "--seed N", int, "The seed of --random-input, and of a search. Default: 0."),
    Flag("compare", "--sync-weights", bool, "Copy B's weights into A first."),
    Flag("compare", "--init", bool, "Compare how the two models are initialised. Implies --sync-weights."),
    Flag("compare", "--random-weights", bool, "Give B seeded weights like trained ones, and sync them."),
    Flag("compare", "--map FILE", Path, "Sync by this map's rules first, and the other weights as usual."),
    Flag("compare", "--weights-a FILE", Path, "Load this checkpoint into A first, by its keys."),
    Flag("compare", "--weights-b FILE", Path, "Load this checkpoint into B first, by its keys."),
    Flag("compare", "--checkpoint-key KEY", str, "Which of a checkpoint's sets of weights to load, as state_dict_ema."),
    Flag(f"{_TRAINING} search", "--train", bool, "Run in train mode, in which running statistics are updated."),
    Flag(_JUDGING, "--backward", bool, "Judge the gradients too."),
    Flag("capture", "--backward", bool, "Store the loss, as `compare --backward` runs it."),
    Flag("compare", "--steps N", int, "Compare N steps of optimizer(model). Implies --backward."),
    Flag("capture", "--steps N", int, "Store a series: N steps of optimizer(model)."),
    Flag(_TRAINING, "--label FILE", str, "The second argument of loss(output, label)."),
    Flag("check", "--reference DIR|FILE.onnx", Path, "Also compare with this golden run."),
    Flag("check", "--update-reference", bool, "Write this run as the --reference, instead of comparing."),
    Flag("check", "--compiled", bool, "Also hold the compiled model against the eager one."),
    Flag("check", "--backend NAME", str, "The compiler backend of --compiled."),
    Flag("compare", "--pair a.MODULE=b.MODULE", list[str], "Pair two modules by hand. Repeatable."),
    Flag(_JUDGING, "--ignore PATTERN", list[str], "Leave out the modules that match. Repeatable."),
    Flag(_JUDGING, "--only PATTERN", list[str], "Judge only the modules that match. Repeatable."),
    Flag("search", "--only PATTERN", list[str], "Search only the functions or modules that match. Repeatable."),
    Flag(_REPORTING, "--allow CAUSE|RULE", list[str], "Report findings of this cause or rule as notes. Repeatable."),
    Flag(_REPORTING, "--accept FILE", Path, "Accepted differences, as `onnxdiff accept` writes them."),
    Flag("compare", "--where INPUT", str, "Count the outputs only where this mask input is on."),
    Flag(_TRAINING, "--no-trials", bool, "Judge the given input only, and run the models on no other."),
    Flag("compare", "--exact", bool, "Also list the calls whose bits differ on equal inputs, in ULPs."),
    Flag(_JUDGING, "--repeat N", int, "Run each call N more times, and find those that vary."),
    Flag(_TRAINING, "--device cpu|cuda[:N]", str, "Where to run. Default: where build() put the model."),
    Flag("search", "--device cpu|cuda[:N]", str, "Where the cases run. Default: cpu."),
    Flag("compare", "--device-a DEVICE", str, "Where A runs."),
    Flag("compare", "--device-b DEVICE", str, "Where B runs."),
    Flag("check capture explain search", "--python PYTHON", str, "Run under another environment's interpreter."),
    Flag("compare", "--python-a PYTHON", str, "Another environment's interpreter for A."),
    Flag("compare", "--python-b PYTHON", str, "Another environment's interpreter for B."),
    Flag("compare", "--watch", bool, "Compare again after each edit, and say what it fixed. Ctrl-C ends."),
    Flag(_REPORTING, "--all", bool, "Add a table of every region."),
    Flag(_REPORTING, "--json FILE", Path, "Write the report as JSON."),
    Flag(_REPORTING, "--html FILE", Path, "Write the report as one HTML page."),
    Flag(_REPORTING, "--junit FILE", Path, "Write the report as JUnit XML."),
    Flag(_REPORTING, "--markdown FILE", Path, "Write a summary for a pull request."),
    Flag(f"{_JUDGING} search", "--reproducers DIR", Path, "Write a small script for each finding."),
    Flag("compare", "--patch FILE", Path, "Write the fixes as a unified diff of A's source. No file is edited."),
    Flag("compare", "--save-weights FILE", Path, "Write A's synced checkpoint, if it is complete and reproduces B."),
    Flag("compare", "--save-map FILE", Path, "Write how A's weights are made of B's, for `onnxdiff convert`."),
    Flag("compare", "--save-onnx DIR", Path, "Write both models' ONNX graphs."),
    Flag("search", "--timeout SECONDS", float, "The most CPU time for one case. Default: 2, and 30 for a model."),
    Flag("search", "--max-memory GIB", float, "The worker's memory. Default: 4, and 8 for a model."),
    Flag(_RUNNING, "--timeout SECONDS", float, "End a worker that takes longer over one step."),
    Flag(_RUNNING, "--max-memory GIB", float, "The most memory for two models together, or for an exported file."),
    Flag("compare", "--one-at-a-time", bool, "Keep B's weights on disk while A runs. Default: when both do not fit."),
    Flag(_ALL, "--verbose", bool, "Show what the models and frameworks print, and tracebacks."),
)
# fmt: on


def flags_of(command: str) -> list[Flag]:
    return [flag for flag in _FLAGS if command in flag.commands.split()]
