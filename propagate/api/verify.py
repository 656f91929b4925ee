"""`propagate.verify`."""

import os
from collections.abc import Sequence
from typing import Any

from propagate.api.call import plan_call
from propagate.api.results import model_result
from propagate.engine.plan import Plan
from propagate.errors import PropagateError
from propagate.numerics.arrays import is_dataset
from propagate.ops.declaration import Operand, model_of
from propagate.report import DatasetReport
from propagate.storage.settings import StorageOptions, using_storage_options
from propagate.workflows.verify import verify_file, verify_plan


def verify(
    subject: object,
    /,
    *,
    storage_options: StorageOptions | None = None,
    trust: str | Sequence[str] = (),
    **arguments: Operand,
) -> Any:
    """Check every pixel against float64. The report's `passed` says whether all agree.

    Returns a `Report`, or for a Dataset a `DatasetReport`, with the variables that models made.

    Parameters
    ----------
    subject
        A model's result or a selection of it, the path of a saved one, or a model.
    storage_options
        For a saved result and its inputs, as fsspec takes them.
    trust
        Hosts in a saved result's recipe that may get your credentials, as HOST or HOST:PORT.
    **arguments
        If the subject is a model: its operands and options.
    """
    with using_storage_options(storage_options, subject):
        return _verify(subject, arguments, [trust] if isinstance(trust, str) else trust)


def _verify(subject: object, arguments: dict[str, Operand], trust: Sequence[str]) -> Any:
    if callable(subject):
        return verify_plan(plan_call(model_of(subject), arguments))
    if arguments:
        raise PropagateError(
            f"verify takes operands only after a model, not {', '.join(arguments)}."
        )
    if isinstance(subject, str | os.PathLike):
        return verify_file(os.fspath(subject), trust=trust)
    if is_dataset(subject):
        from propagate.formats.cf.dataarrays import split_dataset

        stages = {name: model_result(array) for name, array in split_dataset(subject)[0].items()}
        plans = {name: Plan.of([stage]) for name, stage in stages.items() if stage is not None}
        if not plans:
            raise PropagateError("no variable of this Dataset is a model's result.")
        reports = {name: verify_plan(plan) for name, plan in plans.items()}
        return DatasetReport(reports).leaving_out(stages.keys() - plans.keys())
    result = model_result(subject)
    if result is None:
        raise PropagateError(
            "this array is not a model's result, or has been changed since, so there is nothing to "
            "recompute it from. Use verify(model, **operands), which takes any operands."
        )
    return verify_plan(Plan.of([result]))
