"""llama.cpp's nearest match for an arm's speculation."""

import logging
from pathlib import Path

from strata.policies.speculation import Lookup, Mtp, Speculation
from strata.runner.llamacpp.build import Build
from strata.runner.llamacpp.flags import Flags

_log = logging.getLogger(__name__)

# Its kind of draft, and the flag for their number. Its other n-gram kinds would remember the warm-up's answer.
_KINDS = {Lookup: ("ngram-simple", "--spec-ngram-simple-size-m"), Mtp: ("draft-mtp", "--spec-draft-n-max")}


def speculation_flags(build: Build, policy: Speculation, model: Path, head: Path | None) -> Flags:
    """`head` is where the MTP head is, which may be the model's own file."""
    if policy.widest == 1 or (policy.uses_head and not head):
        return {}
    kind, count = _KINDS.get(type(policy), ("", ""))
    is_readable = not head or head == model or (head.is_file() and head.suffix == ".gguf")
    if not (kind and kind in build.help.get("--spec-type", "") and count in build.help and is_readable):
        why = "this build has no such drafts" if is_readable else "it reads an MTP head only from a GGUF file"
        _log.warning(f"speculation has no effect on llama.cpp: {why}.")
        return {}
    flags: Flags = {"--spec-type": kind}
    if isinstance(policy.window, int):
        flags[count] = str(policy.window - 1)
        if kind == "ngram-simple":  # which drops any draft that is shorter than the match
            flags["--spec-ngram-simple-size-n"] = flags[count]
    if head and head != model:
        flags["--spec-draft-model"] = str(head)
    if policy.min_p and head:
        flags["--spec-draft-p-min"] = str(policy.min_p)
    elif policy.min_p:
        _log.warning("speculation.min_p has no effect on llama.cpp: its n-gram drafts have no probability.")
    return flags
