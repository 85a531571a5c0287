"""Words a refusal for the user of an attached model, who does not make the call."""

from dataclasses import replace

from hotshoe.core.errors import Reason, RefusalError

_FIXES = {
    "unsupported-dtype": "load the model in bfloat16 or float16, or run it under torch.autocast",
    "unsupported-device": "move the model to such a device, if the machine has one",
    "unsupported-dropout": "call model.eval() if it is not training",
    "unsupported-gradients": "run the model under torch.no_grad() if it is not training",
}


def reworded(error: RefusalError, path: str | None) -> RefusalError:
    """`path` is None in compiled code, whose layers share their graph."""
    whole = "attach the model with backend='auto'"
    part = (
        f"attach with {path.partition('.')[0]!r}: 'auto' in the mapping of backends" if path else ""
    )
    elsewhere = f"{whole}, or {part} to move only that part" if part else whole

    def for_its_user(reason: Reason) -> Reason:
        if not reason.is_about_the_call:
            return reason
        own = _FIXES.get(reason.code)
        return replace(reason, fix=f"{own}; or {whole}" if own else elsewhere)

    summary = f"in {path}, {error.summary}" if path else error.summary
    changed = type(error)(summary, map(for_its_user, error.reasons))
    changed.__cause__ = error.__cause__
    return changed
