"""Show flags to the trainer's own parser, one at a time, and stop before it trains."""

import argparse
import json
from pathlib import Path
from typing import Any, NoReturn


class _Refusal(Exception):
    pass


def install(file: Path) -> None:
    """`file` holds a JSON list of flags, each a list of words. It is replaced by the answers.

    The parser is caught in use, because a checkout's script can add flags of its own.
    """
    parse = argparse.ArgumentParser.parse_known_args

    def check_and_stop(parser: argparse.ArgumentParser, *args: Any, **kwargs: Any) -> Any:
        if "--num-layers" not in parser._option_string_actions:
            return parse(parser, *args, **kwargs)
        argparse.ArgumentParser.parse_known_args = parse  # type: ignore[method-assign]
        parser.error = _refuse  # type: ignore[method-assign]
        answers = [_complaint(parser, words) for words in json.loads(file.read_text())]
        file.write_text(json.dumps({"complaints": answers}))
        raise SystemExit(0)

    argparse.ArgumentParser.parse_known_args = check_and_stop  # type: ignore[method-assign,assignment]


def _refuse(message: str) -> NoReturn:
    raise _Refusal(message)


def _complaint(parser: argparse.ArgumentParser, words: list[str]) -> str | None:
    try:
        parser.parse_args(words)
    except _Refusal as refusal:
        return str(refusal)
    except Exception as error:  # argparse lets through what a flag's own converter raises
        return f"argument {words[0]}: {type(error).__name__}: {error}"
    return None
