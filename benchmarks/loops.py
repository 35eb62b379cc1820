"""Plant faults in recorded training loops, and count those that are named: `python benchmarks/loops.py [WORD]`.

Each faulty loop and its correct twin are compared with a reference. Plain loops have theirs in the other framework.
The cases of transformers' `Trainer` need the packages transformers and accelerate.
"""

import re
import sys
import tempfile
from contextlib import nullcontext
from itertools import count
from pathlib import Path

import numpy as np
import paddle
import torch

import onnxdiff

WORDS, WIDTH, STEPS = 12, 8, 3
RANDOM = np.random.default_rng(0)
IDS, LABELS = RANDOM.integers(WORDS, size=(2, STEPS, 8, 5))
RAGGED = np.where(np.arange(5) < np.array([5, 5, 4, 5, 1, 2, 2, 1])[:, None], LABELS, -100)
TABLE, HIDDEN, HEAD = (RANDOM.standard_normal((rows, WIDTH)).astype(np.float32) / 2 for rows in (WORDS, WIDTH, WORDS))


def build(fw, dropout=0.0):
    layers = fw.nn.Embedding(WORDS, WIDTH), fw.nn.Linear(WIDTH, WIDTH), fw.nn.Linear(WIDTH, WORDS)
    for layer, weight in zip(layers, (TABLE, HIDDEN, HEAD), strict=True):
        values = {layer.weight: weight if fw is torch or weight is TABLE else weight.T}
        if weight is not TABLE:
            values[layer.bias] = weight[:, 0]
        for tensor, array in values.items():
            tensor.data.copy_(torch.tensor(array)) if fw is torch else tensor.set_value(np.ascontiguousarray(array))
    return fw.nn.Sequential(*layers[:2], fw.nn.Tanh(), *[fw.nn.Dropout(dropout)] * bool(dropout), layers[2])


def plain(fw, folder, fault=None, *, calls=1, clip=0.1, rate=0.01, scale=None, labels=LABELS, dropout=0.0, fused=False):
    """AdamW with clipping and a schedule. Gives the weights after the steps."""
    model, tensor = build(fw, dropout), torch.tensor if fw is torch else paddle.to_tensor
    weights, decay = list(model.parameters()), 0.0 if fault == "decay" else 0.1

    def make():
        if fw is torch:
            adam = torch.optim.AdamW(weights, rate, weight_decay=decay, fused=fused)
            return adam, torch.optim.lr_scheduler.ExponentialLR(adam, 0.8)
        rates = paddle.optimizer.lr.ExponentialDecay(rate, 0.8)
        inside = clip and (paddle.nn.ClipGradByNorm if fault == "each" else paddle.nn.ClipGradByGlobalNorm)(clip)
        return paddle.optimizer.AdamW(rates, parameters=weights, weight_decay=decay, grad_clip=inside), rates

    optimizer, schedule = make()
    clear = optimizer.zero_grad if fw is torch else optimizer.clear_grad
    scaler = torch.amp.GradScaler("cpu", init_scale=scale or 1.0, enabled=bool(scale))
    with onnxdiff.record(model, folder) if folder else nullcontext():
        for ids, wanted in zip(IDS, labels, strict=True):
            for number, (x, y) in enumerate(zip(np.split(ids, calls), np.split(wanted, calls), strict=True)):
                logits = model(tensor(x)).reshape([-1, WORDS])
                if (number == 0 and fault != "uncleared") or fault == "cleared":
                    clear()
                options = {"reduction": "sum", "label_smoothing": 0.1 * (fault == "smoothing")}
                loss = fw.nn.functional.cross_entropy(logits, tensor(y.ravel()), **options)
                tokens = {"means": (y >= 0).sum() * calls, "undivided": (y >= 0).sum()}.get(fault, (wanted >= 0).sum())
                scaler.scale(loss / int(tokens)).backward()
            if fault == "state":
                optimizer.state.clear()
            if clip and fw is torch:
                if fault != "scaled":
                    scaler.unscale_(optimizer)
                torch.nn.utils.clip_grad_norm_(weights, clip)
            scaler.step(optimizer)
            scaler.update()
            if fault != "schedule":
                schedule.step()
    return [each.detach().numpy().tolist() for each in weights]


class Tagger(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = build(torch)

    def forward(self, ids, labels):
        logits = self.layers(ids)
        return {"loss": torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten()), "logits": logits}


def trainer(_, folder, fault=None, *, calls=1, labels=LABELS, **changed):
    """The reference of these is a `Trainer` with no accumulation."""
    from transformers import PrinterCallback, Trainer, TrainingArguments

    settings = {"learning_rate": 0.01, "weight_decay": 0.1, "max_grad_norm": 0.1, "max_steps": STEPS, **changed}
    quiet = {"use_cpu": True, "disable_tqdm": True, "save_strategy": "no", "report_to": []}
    sizes = {"per_device_train_batch_size": 8 // calls, "gradient_accumulation_steps": calls}
    data = [{"ids": x, "labels": y} for x, y in zip(IDS.reshape(-1, 5), labels.reshape(-1, 5), strict=True)]
    model = Tagger()
    run = Trainer(model, TrainingArguments(f"{folder}-output", **settings, **quiet, **sizes), train_dataset=data)
    run.remove_callback(PrinterCallback)
    with onnxdiff.record(model, folder):
        run.train()


# The loop, its framework, the fault's arguments, those that the twin has too, and what the one finding must say.
FAULTS = {
    "torch: no zero_grad": (plain, torch, {"fault": "uncleared"}, {}, "does not clear"),
    "torch: no clipping": (plain, torch, {"clip": None}, {}, "clipping differs"),
    "torch: no unscale_": (plain, torch, {"fault": "scaled"}, {"scale": 1024.0}, "while they are scaled"),
    "torch: scheduler not stepped": (plain, torch, {"fault": "schedule"}, {}, "not stepped"),
    "torch: mean of means": (plain, torch, {"fault": "means"}, {"calls": 2, "labels": RAGGED}, "mean of means"),
    "torch: zero_grad between calls": (plain, torch, {"fault": "cleared"}, {"calls": 2}, "not the sum over all"),
    "torch: optimizer's state lost": (plain, torch, {"fault": "state"}, {}, "lost or loaded its state"),
    "torch: label smoothing": (plain, torch, {"fault": "smoothing"}, {}, "losses or labels differ"),
    "paddle: no clear_grad": (plain, paddle, {"fault": "uncleared"}, {"calls": 2}, "does not clear"),
    "paddle: another limit": (plain, paddle, {"clip": 0.2}, {}, "clipping differs"),
    "paddle: each tensor clipped": (plain, paddle, {"fault": "each"}, {}, "ClipGradByNorm"),
    "paddle: doubled rate": (plain, paddle, {"rate": 0.02}, {}, "learning rate differs"),
    "paddle: scheduler not stepped": (plain, paddle, {"fault": "schedule"}, {}, "not stepped"),
    "paddle: calls not averaged": (plain, paddle, {"fault": "undivided"}, {"calls": 4}, "calls are summed"),
    "paddle: no weight decay": (plain, paddle, {"fault": "decay"}, {}, "weight decay differs"),
    "Trainer: another limit": (trainer, torch, {"max_grad_norm": 1.0}, {}, "clipping differs"),
    "Trainer: mean of means": (trainer, torch, {"labels": RAGGED}, {"calls": 2}, "mean of means"),
    "Trainer: a constant rate": (trainer, torch, {"lr_scheduler_type": "constant"}, {}, "learning rate differs"),
    "Trainer: another beta2": (trainer, torch, {"adam_beta2": 0.99}, {"calls": 4}, "beta2 differs"),
    "Trainer: no weight decay": (trainer, torch, {"weight_decay": 0.0}, {}, "weight decay differs"),
}
_NUMBERS = count()


def judged(root, loop, fw, settings):
    """The report on one loop against its reference, which has the same labels and takes each batch whole."""
    own, other = (Path(root, str(next(_NUMBERS))) for _ in range(2))
    loop(fw, own, **settings)
    loop(paddle if fw is torch else torch, other, labels=settings.get("labels", LABELS))
    return onnxdiff.compare(own, other)


if __name__ == "__main__":
    named = false_matches = twins = 0
    chosen = {name: case for name, case in FAULTS.items() if all(word in name for word in sys.argv[1:])}
    with tempfile.TemporaryDirectory() as scratch:
        for name, (loop, fw, fault, shared, words) in chosen.items():
            report, twin = (judged(scratch, loop, fw, settings) for settings in (shared | fault, shared))
            is_named = len(report.findings) == 1 and bool(re.search(words, report.findings[0].message))
            print(f"{name:32} {report.verdict:12} {'named' if is_named else 'NOT NAMED':10} twin: {twin.verdict}")
            print(*[report] * (not is_named), *[twin] * (twin.verdict != "match"), sep="\n", end="", flush=True)
            named += is_named
            false_matches += report.verdict == "match"
            twins += twin.verdict == "match"
    print(f"{named} of {len(chosen)} named, {false_matches} false matches, {twins} twins match")
