"""Times speculation against plain decoding or another baseline, in interleaved rounds of fresh processes.

python -m benchmarks.speculation lookup device=cpu     # Granite: repeating a passage, editing it, and free prose
python -m benchmarks.speculation widths device=cuda    # the synthetic model's MTP head, by window width
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.runs import strata_run
from strata.runner.method.ratio import paired_ratio

PASSAGE = (
    "The ferry left the harbour at six, while the town was still dark. Marta stood at the rail and counted the "
    "lights along the breakwater, as her father had taught her. The crossing took three hours in calm weather, and "
    "the crew used the time to mend nets, check the engine and argue about football. Near the island the water "
    "turned from grey to green. Marta could see the white wall of the school, the church with its crooked tower, and "
    "the shop where her aunt sold bread, rope and postcards. Nothing seemed to have changed in eleven years. She "
    "picked up her suitcase, thanked the captain, and walked down the ramp into the smell of diesel and wet stone."
)
MISSPELT = PASSAGE.replace("captain", "captian").replace("weather", "wether")
PROMPTS = {
    # Asked only to "repeat this passage word for word", Granite paraphrases it, and a lookup gains little.
    "repeat": f'Text:\n"""\n{PASSAGE}\n"""\n\nOutput the text above exactly as it is written, with no changes.',
    "spelling": f"Fix the spelling mistakes in this passage, and keep everything else as it is.\n\n{MISSPELT}",
    "rename": f"Copy this passage, but change the name Marta to Ingrid. Change nothing else.\n\n{PASSAGE}",
    "story": "Write a short story about a lighthouse keeper who receives an unexpected letter.",
    "essay": "Explain why some cities grow while others shrink.",
}
WINDOWS = [*map(str, range(2, 9)), "auto"]


def compare(drafter: str, windows: list[str], baseline: str, *overrides: str) -> list[list[dict[str, Any]]]:
    """Returns each arm's results in the order of their rounds. The baseline comes first."""
    arms = {"baseline": ",".join(f"'{each}'" for each in baseline.split())} | {
        f"{drafter}_{window}": f"'speculation={drafter}','speculation.window={window}'" for window in windows
    }
    listed = ",".join(f"{{name:{name},overrides:[{own}]}}" for name, own in arms.items())
    results = sorted(strata_run("-m", f"arms=[{listed}]", *overrides), key=lambda result: result["repeat"])
    return [[result for result in results if result["arm"] == name] for name in arms]


def show(label: str, metrics: list[dict[str, float]], baseline: list[dict[str, float]]) -> None:
    def median(name: str) -> float:
        return statistics.median(each[name] for each in metrics if name in each)

    ratio = paired_ratio([(a["decode_tok_s"], b["decode_tok_s"]) for a, b in zip(metrics, baseline, strict=True)])
    interval = " ({:.2f} to {:.2f})".format(*ratio.interval) if ratio.interval else ""
    acceptance = f", acceptance {median('draft_acceptance'):.2f}" if median("drafts_offered") else ""
    print(
        f"{label:24}{median('decode_tok_s'):7.1f} tok/s  {ratio.value:.2f}x{interval}  "
        f"{median('tokens_per_window'):.2f} tokens per window{acceptance}"
    )


def lookup(windows: list[str], baseline: str, overrides: list[str]) -> list[list[dict[str, Any]]]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "requests.jsonl")
        path.write_text("\n".join(json.dumps({"name": name, "prompt": text}) for name, text in PROMPTS.items()))
        arms = compare("lookup", windows, baseline, f"workload.path={path}", "workload.max_tokens=192", *overrides)
    for index, name in enumerate(PROMPTS):
        metrics = [[result["requests"][index]["metrics"] for result in arm] for arm in arms]
        for arm, own in zip(arms, metrics, strict=True):
            show(f"{name}, {arm[0]['arm']}", own, metrics[0])
    return arms


def widths(windows: list[str], baseline: str, overrides: list[str]) -> list[list[dict[str, Any]]]:
    """Uses the synthetic model unless another is named, since the default one has no MTP head."""
    names_a_model = any(override.startswith(("pack=", "pack.path=")) for override in overrides)
    arms = compare("mtp", windows, baseline, *["pack=synthetic"] * (not names_a_model), *overrides)
    for arm in arms:
        show(arm[0]["arm"], [result["metrics"] for result in arm], [result["metrics"] for result in arms[0]])
    return arms


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("study", choices=["lookup", "widths"])
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="for strata-run")
    parser.add_argument("--windows", help="as 3,8,auto. By default auto for lookup, and all for widths")
    parser.add_argument("--baseline", default="speculation=none", help="the first arm's overrides, with spaces between")
    arguments = parser.parse_intermixed_args()
    study, windows = (lookup, ["auto"]) if arguments.study == "lookup" else (widths, WINDOWS)
    windows = arguments.windows.split(",") if arguments.windows else windows
    arms = study(windows, arguments.baseline, arguments.overrides)
    hashes = {result["answer_hash"] for arm in arms for result in arm}
    print("The answers are the same." if len(hashes) == 1 else "The answers differ.")
    if arms[0][0]["synthetic"]:
        print("These figures are from the synthetic model.")


if __name__ == "__main__":
    main()
