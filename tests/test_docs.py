"""The manual's links, paths and commands are right, and its reference has every key and metric."""

import re
import shlex
import signal
from dataclasses import asdict
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import yaml
from markdown_it import MarkdownIt

from strata.backends.structs import Timers
from strata.cli import run
from strata.config.compose import compose_request
from strata.config.overrides import flatten
from strata.config.schema import Config
from strata.planner.machine import Machine
from strata.platform import shell
from strata.platform.stops import counting_stops
from strata.platform.terminal import config_parser
from strata.policies.specs import POLICY_GROUPS
from strata.runner.arm.child import run_job
from strata.runner.arm.measure import Reading, metrics_of
from strata.runner.arm.prepare import prepare
from strata.runner.method.conditions import watching
from strata.runner.records.mlflow_store import MlflowStore
from strata.runner.server.answers import Answer, metrics_from

LIGHT_UI = (
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION=false MLFLOW_DISABLE_TELEMETRY=true "
    "mlflow ui --backend-store-uri sqlite:///runs/mlflow.db --workers 1"
)
ROOT = Path(__file__).parents[1]
DOCS = sorted(ROOT.glob("docs/**/*.md"))
REFERENCE = (ROOT / "docs/reference.md").read_text(encoding="utf-8")
each_page = pytest.mark.parametrize("page", [ROOT / "README.md", *DOCS], ids=lambda page: page.name)


def tokens_of(page):
    blocks = MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))
    return [token for block in blocks for token in [block, *(block.children or [])]]


def links_of(page):
    """Each one within the project, as a path and an anchor."""
    addresses = (token.attrs.get("href") or token.attrs.get("src") for token in tokens_of(page))
    parts = (urlsplit(address) for address in addresses if address)
    return [((page.parent / (each.path or page.name)).resolve(), each.fragment) for each in parts if not each.scheme]


def anchors_of(page):
    """As GitHub makes them."""
    tokens = tokens_of(page)
    titles = (tokens[index + 1].content for index, token in enumerate(tokens) if token.type == "heading_open")
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


@each_page
def test_links_and_anchors_exist(page):
    links = links_of(page)
    assert [(path, at) for path, at in links if not path.exists() or (at and at not in anchors_of(path))] == []


@each_page
def test_the_files_and_benchmarks_that_it_names_exist(page):
    text = page.read_text(encoding="utf-8")
    paths = re.findall(r"(?<![\w/.-])((?:strata|tests|benchmarks|examples|kernels)/[\w/]+\.(?:py|yaml|h|c|cu))\b", text)
    paths += [f"benchmarks/{name}.py" for name in re.findall(r"\bbenchmarks\.(\w+)", text)]
    packages = "|".join(folder.name for folder in ROOT.glob("strata/*/"))
    paths += [f"strata/{path}" for path in re.findall(rf"`((?:{packages})/[\w/]+\.py)`", text)]
    assert [path for path in paths if not (ROOT / path).exists()] == []


@each_page
def test_mlflow_is_started_light_and_without_its_telemetry(page):
    commands = re.findall(r"^.*mlflow (?:ui|server) -.*$", page.read_text(encoding="utf-8"), re.M)
    assert set(commands) <= {LIGHT_UI}


def test_the_help_and_the_closing_lines_give_the_same_light_command(monkeypatch, capsys):
    command = LIGHT_UI.replace("mlflow ui", f"{shell.program('mlflow')} ui")
    monkeypatch.setattr("sys.argv", ["strata-run", "--help"])
    with pytest.raises(SystemExit):
        run.main()
    assert command in capsys.readouterr().out and MlflowStore(Path("runs")).viewer == command
    monkeypatch.setenv("PATH", "")  # uv and pipx put only strata's own commands on it.
    assert Path(shlex.split(MlflowStore(Path("runs")).viewer)[2]).is_file()


def test_the_readme_lists_every_page():
    assert set(DOCS) <= {path.resolve() for path, _ in links_of(ROOT / "README.md")}


def test_the_pages_that_the_code_cites_exist():
    files = [file for folder in ("strata", "conf", "tests", "benchmarks") for file in ROOT.glob(f"{folder}/**/*")]
    texts = (file.read_text(encoding="utf-8") for file in files if file.suffix in (".py", ".yaml", ".md"))
    cited = {ROOT / path for text in texts for path in re.findall(r"\bdocs/[\w/-]+\.md", text)}
    assert cited and cited <= set(DOCS)


@each_page
def test_its_commands_have_valid_settings(page, monkeypatch):
    """Those that need an earlier sweep or a launcher are left out."""
    monkeypatch.chdir(ROOT)
    parser = config_parser("strata", "", "")
    parser.add_argument("-m", action="store_true")
    scripts = (token.content.replace("\\\n", "") for token in tokens_of(page) if token.info == "sh")
    command = re.compile(r"\bstrata-(?:run|serve|chat|models plan|models check)\b(.*)")
    for line in (line for script in scripts for line in command.findall(script)):
        if "<sweep>" not in line and "launcher" not in line and " -p " not in line:
            arguments = parser.parse_intermixed_args(shlex.split(line, comments=True))
            assert compose_request(arguments.overrides, arguments.m, arguments.config_dir).arms


def names_in(text):
    """Returns the words of its code spans, so `key=value` gives both."""
    return {word for span in re.findall(r"`([^`\n]+)`", text) for word in re.findall(r"[\w.]+", span)}


def test_the_reference_has_every_key_and_every_option_of_a_group():
    names = set(dict(flatten(asdict(Config()))))
    for file in ROOT.glob("conf/*/*.yaml"):
        if (group := file.parent.name) != "experiment":
            names.add(file.stem)
        if group in POLICY_GROUPS:
            names |= {f"{group}.{key}" for key in yaml.safe_load(file.read_text()) if key != "_target_"}
    assert names - names_in(REFERENCE) == set()


def test_the_reference_shows_the_true_defaults():
    groups = [
        each for each in yaml.safe_load((ROOT / "conf/config.yaml").read_text())["defaults"] if isinstance(each, dict)
    ]
    defaults = dict(flatten(asdict(Config()))) | dict(flatten(compose_request([], False).arms[0].config))
    defaults |= {group: option for each in groups for group, option in each.items()}
    first_cells = " ".join(re.findall(r"^\| ([^|]*) \|", REFERENCE, re.M))
    shown = {key: yaml.safe_load(value) for key, value in re.findall(r"`([\w.]+)=([^`]+)`", first_cells)}
    assert shown and {key: defaults.get(key) for key in shown} == shown


def test_the_reference_has_every_metric_and_no_other(tmp_path, mixed_file):
    metrics, conditions = set(), set()

    def measure(*overrides):
        short = [f"pack.path={mixed_file}", "device=cpu", "workload.max_tokens=24", "workload.ignore_eos=true"]
        [job] = prepare(compose_request([*short, *overrides], False).arms, Machine()).values()
        with watching(job, cold=False) as found:
            metrics.update(run_job(job, tmp_path)["metrics"])
        conditions.update(found)

    measure("memory.ram=30%", "lookahead=foresight", "speculation=lookup", "speculation.window=2")
    measure("memory.vram=50%", "memory.vram_cache=100%", "lookahead=preload", "trace=true")
    measure("engine=replay", f"engine.trace={next(tmp_path.glob('*.trace.npz'))}")
    with counting_stops() as stops:
        signal.raise_signal(signal.SIGCONT)
    streamed = metrics_of([Reading(1, [0], 1, [], {}, streamed_experts=1)])  # This and one timer need a GPU.
    metrics.update(
        metrics_from(
            [Answer(tokens=2, prompt_tokens=1, reused_tokens=0, first_token_s=1, decode_s=1, reported_decode_s=1)]
        )
    )
    metrics.update(stops, streamed, (f"{name}_ms_per_token" for name in Timers._fields))

    _, metric_table, condition_table = re.split(r"\| (?:metric|condition) \|", REFERENCE)
    assert names_in(metric_table) == metrics and conditions <= names_in(condition_table)
