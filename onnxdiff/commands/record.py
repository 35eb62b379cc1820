"""Capture a model's calls inside the user's own loop."""

import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from onnxdiff.commands.record_loop import Loop, Unreadable
from onnxdiff.core.converter import Converter, Model
from onnxdiff.core.files import check_outputs
from onnxdiff.core.inputs import Inputs
from onnxdiff.core.nested import leaves, select
from onnxdiff.core.numpy_types import own_scalar_types
from onnxdiff.core.registry import converter_for
from onnxdiff.core.scratch import scratch_folder
from onnxdiff.errors import OnnxdiffError, short_reason
from onnxdiff.evaluation.audit import audit_capture
from onnxdiff.recording import recording
from onnxdiff.recording.snapshot import drawing_from
from onnxdiff.storage.ranks import RankEntry, write_rank
from onnxdiff.storage.schema import RunOptions
from onnxdiff.storage.steps import rank_folder, ranks_in, step_folder, steps_in
from onnxdiff.storage.writing import write_capture

_GENERATOR_METHODS = (("get_state", "set_state"), ("getstate", "setstate"))


@contextmanager
def record(
    model: Any, folder: str | os.PathLike[str], *, every: int = 1, skip: int = 0, steps: int | None = None
) -> Iterator[None]:
    """Store captures of the calls of `model(...)` in this block, with their gradients and the optimizer's updates.

    >>> with onnxdiff.record(model, "run_torch", every=2):
    ...     for x, y in batches:
    ...         train_step(model, x, y)

    The first `skip` calls are left out. Then each `every`-th is stored, as `step-000000`, `step-000002` and so on,
    until there are `steps` of them. In a distributed job each rank writes to a folder of its own inside `folder`.
    """
    for name, value, least in (("every", every, 1), ("skip", skip, 0), ("steps", 1 if steps is None else steps, 1)):
        if type(value) is not int or value < least:
            raise OnnxdiffError(f"{name}={value!r} is out of range. Give a whole number from {least} up.")
    converter, series = converter_for(model), Path(folder).absolute()
    sharded = any(map(converter.is_fully_sharded, converter.modules(model).values()))
    model, (rank, ranks) = converter.unwrapped(model), converter.rank()
    if sharded:
        raise OnnxdiffError(
            "Weights that are sharded in this way are not judged. Use fully_shard, or plain data parallelism."
        )
    job, series = series, rank_folder(series, rank) if ranks > 1 else series
    check_outputs([], [series])
    if steps_in(series) or (steps_in(job) if ranks > 1 else ranks_in(job)):
        raise OnnxdiffError(f"{folder} holds steps already, which new ones would mix with. Remove it, or name another.")
    if ranks > 1:
        write_rank(job, RankEntry(rank=rank, ranks=ranks))
    calls, ended = 0, False

    def call(args: Sequence[Any], kwargs: Mapping[str, Any], proceed: Callable[[], Any]) -> Any:
        nonlocal calls
        step, calls = calls, calls + 1
        wanted = step >= skip and (step - skip) % every == 0 and (steps is None or step < skip + steps * every)
        if converter.gradients_on():
            loop.next_call()
        if isinstance(loop.failure, Unreadable) and ranks == 1:
            raise loop.failure
        if loop.failure or (steps is not None and step >= skip + steps * every and not loop.is_waiting):
            end()  # Now, since a long job may well be killed before its block ends.
        if converter.gradients_on() or ranks > 1:  # An extra run would make extra collectives.
            return loop.record(step, args, kwargs, proceed) if wanted else proceed()
        if wanted:
            # With gradients off a framework may take a fast path that recording turns off, so extra runs are recorded.
            _store(converter, model, Inputs(tuple(args), kwargs), series, step)
        return proceed()

    def end(error: BaseException | None = None) -> None:
        """Raising on one rank would leave the others in the job's next collective. The comparison reports it."""
        nonlocal ended
        if ended:
            return
        ended, cause = True, loop.failure or error
        if ranks > 1:
            with suppress(OSError):
                write_rank(job, RankEntry(rank=rank, ranks=ranks, failure=short_reason(cause) if cause else None))
        if loop.failure:
            where = f" on rank {rank}" if ranks > 1 else ""
            print(f"onnxdiff: recording stopped{where}: {short_reason(loop.failure)}", file=sys.stderr)

    with scratch_folder() as scratch, own_scalar_types():
        loop, error = Loop(converter, model, series, scratch), None
        try:
            with _intercepted(model, call), converter.watching_loop(loop):
                yield
        except BaseException as raised:
            error = raised
            raise
        finally:
            loop.finish()
            end(error)
    if loop.failure and ranks == 1:
        raise OnnxdiffError(f"Recording stopped, and the loop ran on: {short_reason(loop.failure)}") from loop.failure
    if not calls:
        warnings.warn("onnxdiff.record stored nothing. It records model(x), and not model.forward(x).", stacklevel=3)


@contextmanager
def _intercepted(model: Model, around: Callable[..., Any]) -> Iterator[None]:
    """On the class, so that it comes before the model's own hooks, and no copy or pickle of the model holds it."""
    kind, inside = type(model), threading.local()
    own = vars(kind).get("__call__")

    def call(self: Model, /, *args: Any, **kwargs: Any) -> Any:
        proceed = partial(own, self) if own else super(kind, self).__call__
        if self is not model or getattr(inside, "call", False):
            return proceed(*args, **kwargs)
        inside.call = True
        try:
            return around(args, kwargs, partial(proceed, *args, **kwargs))
        finally:
            inside.call = False

    kind.__call__ = call
    try:
        yield
    finally:
        if own:
            kind.__call__ = own
        else:
            del kind.__call__


def _store(converter: Converter, model: Model, inputs: Inputs, series: Path, step: int) -> None:
    modes = [(layer, layer.training) for layer in converter.modules(model).values()]
    # A model without parameters runs where its input is.
    given = [] if converter.parameters(model) else select([inputs.args, inputs.kwargs], converter.is_tensor)
    wanted = converter.traits(given[0]).device if given else None
    with ExitStack() as stack:
        scratch = stack.enter_context(scratch_folder())
        _keep_own_generators(converter, model, inputs, stack)
        stack.enter_context(drawing_from(None, converter))
        stack.enter_context(converter.prepare())
        device = stack.enter_context(converter.running(model, train=model.training, device=wanted))
        for layer, training in modes:
            layer.training = training
        _swap_statistics(converter, model, stack)
        made = recording.record(converter, model, inputs.args, inputs.kwargs, device=device, folder=scratch)
        audits = audit_capture(made.capture, made.replay)
        options = RunOptions(train=bool(model.training), step=step)
        write_capture(
            step_folder(series, step), made.capture, audits, inputs, model=type(model).__name__, options=options
        )


def _swap_statistics(converter: Converter, model: Model, stack: ExitStack) -> None:
    """Give the extra runs copies of the running statistics.

    Writing the old values back into the real ones would count as a change, and an earlier call's backward pass that is
    still to come would refuse it. Layers with matrices are left alone: a recurrent one keeps its tensors in one block.
    """
    copies: dict[int, Any] = {}
    for layer in converter.modules(model).values():
        tables = [table for table in vars(layer).values() if isinstance(table, dict)]
        held = [(table, key, each) for table in tables for key, each in table.items() if converter.is_tensor(each)]
        if any(len(tensor.shape) > 1 for *_, tensor in held):
            continue
        for table, key, tensor in held:
            if 0 not in tensor.shape and not (traits := converter.traits(tensor)).requires_grad:
                copy = converter.to_tensor(converter.to_array(tensor), traits.device, traits)
                table[key] = copies.setdefault(id(tensor), copy)
                stack.callback(table.__setitem__, key, tensor)


def _keep_own_generators(converter: Converter, model: Model, inputs: Inputs, stack: ExitStack) -> None:
    """A generator that a layer holds or is passed would be advanced by the extra runs."""
    holders = [inputs.args, inputs.kwargs, *map(vars, converter.modules(model).values())]
    for _, held in leaves(holders):
        if isinstance(held, np.random.Generator):
            stack.callback(setattr, held.bit_generator, "state", held.bit_generator.state)
        elif type(held).__name__ in ("Generator", "RandomState", "Random"):
            for getter, setter in _GENERATOR_METHODS:
                if hasattr(held, getter):
                    stack.callback(getattr(held, setter), getattr(held, getter)())
