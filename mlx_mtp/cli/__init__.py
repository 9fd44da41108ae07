"""The `mlx_mtp` command. Each subcommand imports MLX only when it runs."""

import errno
import logging
import os
import re
import signal
import sys
from typing import NoReturn

import click

from ..errors import MTPError, first_line
from ..options import OPTIONS
from .bench import bench
from .chat import chat
from .compare import compare
from .convert import convert
from .doctor import doctor
from .evaluate import evaluate
from .generate import generate
from .inspect import inspect
from .launch import first_rank_prints, require_distributed
from .report import report
from .serve import serve
from .train import train
from .tune import tune
from .verify import verify

__all__ = ["main"]


@click.group(
    context_settings={
        "help_option_names": ["-h", "--help"],
        "max_content_width": 100,
        "show_default": True,
    }
)
@click.version_option(package_name="mlx-mtp")
@click.pass_context
def cli(context: click.Context) -> None:
    """Multi-token-prediction speculative decoding on MLX."""
    require_distributed(context.invoked_subcommand)


EXAMPLES = {
    generate: '--model Qwen/Qwen3.5-0.8B --prompt "Explain a ring buffer." --show-drafts',
    chat: "--model Qwen/Qwen3.5-0.8B",
    serve: "--model Qwen/Qwen3.5-0.8B --port 8080",
    inspect: "Qwen/Qwen3.5-0.8B",
    convert: "--hf-path Qwen/Qwen3.5-0.8B --mlx-path qwen-4bit --quantize",
    train: "--model Qwen/Qwen3-4B --out my-head --minutes 60",
    verify: '--model Qwen/Qwen3.5-0.8B --prompt "Explain a ring buffer."',
    evaluate: "--model Qwen/Qwen3.5-0.8B --tasks gsm8k --limit 100",
    tune: "--model Qwen/Qwen3.5-0.8B",
    doctor: "--model Qwen/Qwen3.5-0.8B",
    compare: "--gguf Qwen3.6-27B-Q4_K_M.gguf",
    bench: "--model Qwen/Qwen3.5-0.8B --depths 0,2,auto",
    report: "laptop.csv studio.csv",
}
for command, example in EXAMPLES.items():
    command.epilog = f"\b\nExample:\n  mlx_mtp {command.name} {example}"
    cli.add_command(command)


def main() -> NoReturn:
    """Run the command, and end any failure that a user can cause with one line."""
    log = logging.getLogger("mlx_mtp")
    log.addHandler(handler := logging.StreamHandler())
    handler.setFormatter(_Formatter())
    log.setLevel(logging.INFO)
    log.propagate = False
    # Or transformers would say that it found no PyTorch, and that a long prompt is long.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    try:
        with first_rank_prints(), cli.make_context("mlx_mtp", sys.argv[1:]) as context:
            cli.invoke(context)
        sys.stdout.flush()
    except click.exceptions.Exit as done:
        sys.exit(done.exit_code)
    except click.exceptions.NoArgsIsHelpError as usage:
        click.echo(usage.format_message(), err=True)
        sys.exit(2)
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "mlx_mtp"
        _fail(f"{error.format_message().rstrip('.')}; see '{command} --help'", 2)
    except MTPError as error:
        _fail(_spelled(str(error)), 1)
    except KeyboardInterrupt:
        _leave(128 + signal.SIGINT)
    except BrokenPipeError:
        _leave(128 + signal.SIGPIPE)
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        cure = "make room on the disk" if full else "check the path and its permissions"
        _fail(f"{first_line(error)}; {cure}", 1)
    sys.exit(0)


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        """The server's other lines quote requests, whose fields keep their names."""
        line = super().format(record)
        return _spelled(line) if line.startswith("warning: ") else line


def _spelled(message: str) -> str:
    """The library's messages name Python's keywords, where a command's user typed flags."""
    command = cli.commands.get("".join(sys.argv[1:2]), cli)
    flags = {param.name: param.opts[0] for param in command.params if param.name in OPTIONS}
    # A name without an underscore is an ordinary word too, unless it is given a value.
    keyword = r"(?<!\S)\w+_\w+(?=[ ,;]|$)|^\w+(?= is )|(?<=use )depth(?= \d)"
    return re.sub(keyword, lambda found: flags.get(found[0], found[0]), message)


def _fail(message: str, status: int) -> NoReturn:
    click.echo(f"error: {' '.join(message.splitlines())}", err=True)
    _leave(status)


def _leave(status: int) -> NoReturn:
    # Python flushes stdout as it exits, which would fail again on a closed pipe or a full disk.
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    sys.exit(status)
