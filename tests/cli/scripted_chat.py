"""strata-chat on a scripted engine. $SCRIPT has its arguments as JSON, and the prompts are left in $PROMPTS."""

import atexit
import json
import os
from pathlib import Path

from strata.cli import chat
from strata.engine import opening
from tests.chat.scripted import ScriptedEngine


def open_engine(config, chats):
    engine = ScriptedEngine(**json.loads(os.environ["SCRIPT"]))
    atexit.register(lambda: Path(os.environ["PROMPTS"]).write_text(json.dumps(engine.prompts)))
    return engine


if __name__ == "__main__":
    opening.open_engine = open_engine
    chat.main()
