"""The command line. Commands import their code when they run, so that `--help` is quick."""

import asyncio
import contextlib
import os
import threading
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer

from rollout_worker.config import Config, load_config
from rollout_worker.errors import SetupError
from rollout_worker.logs import Redactor, configure_logs

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

_DEFAULT_CONFIG = Path("worker.toml")
_EXIT_HANDLERS_S = 2
ConfigOption = Annotated[
    Path | None, typer.Option("--config", "-c", help="The TOML file. Default: worker.toml, if it is there.")
]
NoAuthOption = Annotated[bool, typer.Option("--no-auth", help="Let other machines in without an API key.")]


@contextlib.contextmanager
def _plain_errors(config: Config | None = None) -> Iterator[None]:
    try:
        yield
    except SetupError as error:
        typer.echo(f"error: {Redactor(config.secrets if config else ())(str(error))}", err=True)
        raise typer.Exit(2) from None
    except asyncio.CancelledError:
        typer.echo("interrupted", err=True)
        raise typer.Exit(130) from None


def _configure(path: Path | None, is_quiet: bool = False) -> Config:
    with _plain_errors():
        if path is None and _DEFAULT_CONFIG.is_file():
            path = _DEFAULT_CONFIG
        if path is None and not any(name.startswith("ROLLOUT_MODEL") for name in os.environ):
            raise SetupError(
                "there is no worker.toml here; pass --config, or write one with `rollout-worker init`"
            )
        config = load_config(path)
    settings = config.server
    level = "warning" if is_quiet and "log_level" not in settings.model_fields_set else settings.log_level
    configure_logs(settings.log_format, level, config.secrets)
    return config


def _show_version(is_asked: bool) -> None:
    if is_asked:
        typer.echo(version("rollout-worker"))
        raise typer.Exit


@app.callback()
def _root(
    _version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    """Exact, scored, crash-safe rollouts for reinforcement learning on language models."""


@app.command()
def serve(
    config: ConfigOption = None,
    no_auth: NoAuthOption = False,
    cancel_pending: Annotated[
        bool,
        typer.Option(
            "--cancel-pending", help="Cancel the pending groups that a changed config does not fit."
        ),
    ] = False,
) -> None:
    """Run the HTTP service."""
    from rollout_worker.commands.runtime import run_main
    from rollout_worker.commands.serve import serve

    settings = _configure(config)
    with _plain_errors(settings):
        run_main(serve(settings, no_auth, cancel_pending))


@app.command()
def run(
    tasks: Annotated[
        list[Path],
        typer.Argument(
            help="Task files (JSONL, JSON, CSV, TSV, Parquet or Arrow), folders or globs. "
            "A .toml file names reasoning-gym data sets to generate."
        ),
    ],
    config: ConfigOption = None,
    out: Annotated[Path, typer.Option("--out", "-o", help="Gets a group on each line.")] = Path(
        "rollouts.jsonl"
    ),
    prompt_column: Annotated[str | None, typer.Option(help="The column that holds the prompt.")] = None,
    data_column: Annotated[
        list[str] | None,
        typer.Option(help="A column that is data, though a request has a field of its name."),
    ] = None,
    answer_column: Annotated[
        str | None, typer.Option(help="The column, or dotted path, that holds the right answer.")
    ] = None,
    prompt_template: Annotated[
        str | None, typer.Option(help="Builds the prompt from columns, as in 'Solve: {question}'.")
    ] = None,
    continue_final_message: Annotated[
        bool,
        typer.Option("--continue-final-message", help="Go on with an assistant message that ends a prompt."),
    ] = False,
    agent: Annotated[str | None, typer.Option(help="The configured agent that plays the tasks.")] = None,
    n: Annotated[int | None, typer.Option("--n", "-n", help="Rollouts for each task.")] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Only the first so many tasks.")] = None,
    temperature: Annotated[float | None, typer.Option(help="The temperature for every task.")] = None,
    max_tokens: Annotated[int | None, typer.Option(help="The most tokens in a turn, for every task.")] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Keep the groups in --out, and sample only the other tasks.")
    ] = False,
) -> None:
    """Roll out task files, write the groups as JSONL, and print a summary."""
    from rollout_worker.commands.run import run_tasks
    from rollout_worker.commands.run_selection import Selection
    from rollout_worker.commands.runtime import run_main
    from rollout_worker.tasks import Layout

    settings = _configure(config, is_quiet=True)
    layout = Layout(
        prompt_column,
        data_column or (),
        answer_column,
        prompt_template,
        continue_final_message,
        settings.model.images,
    )
    selection = Selection(n, limit, temperature, max_tokens)
    with _plain_errors(settings):
        if not run_main(run_tasks(settings, tasks, out, layout, agent, selection, resume)):
            raise typer.Exit(1)


@app.command("tasks")
def write_tasks(
    agent: Annotated[str, typer.Option(help="The configured agent that is a verifiers environment.")],
    out: Annotated[Path, typer.Option("--out", "-o", help="Gets a task on each line.")],
    config: ConfigOption = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Only the first so many tasks.")] = None,
) -> None:
    """Write a verifiers environment's tasks as a task file."""
    from rollout_worker.commands import tasks
    from rollout_worker.commands.runtime import run_main

    settings = _configure(config, is_quiet=True)
    with _plain_errors(settings):
        typer.echo(f"wrote {run_main(tasks.write_tasks(settings, agent, out, limit))} tasks to {out}")


@app.command()
def compare(
    a: Annotated[Path, typer.Argument(help="The baseline: a JSONL file that `run` wrote, or a data folder.")],
    b: Annotated[Path, typer.Argument(help="The run to compare with it.")],
    by_prompt: Annotated[
        bool, typer.Option("--by-prompt", help="Pair tasks by their prompt and answer, not by their id.")
    ] = False,
    top: Annotated[int, typer.Option(min=0, help="How many of the tasks that changed most to list.")] = 10,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not tables.")] = False,
) -> None:
    """Pair two runs by task, and print their difference with a 95% interval."""
    from rollout_worker.commands.compare import compare

    with _plain_errors():
        if not compare(a, b, by_prompt, top, as_json):
            raise typer.Exit(1)


@app.command()
def rescore(
    source: Annotated[Path, typer.Argument(help="A data folder, or a JSONL file that `run` wrote.")],
    config: ConfigOption = None,
    out: Annotated[
        Path | None, typer.Option("--out", "-o", help="Gets the groups with their new scores.")
    ] = None,
) -> None:
    """Apply the config's rewards to stored rollouts, and show which advantages change sign."""
    from rollout_worker.commands.rescore import rescore
    from rollout_worker.commands.runtime import run_main

    settings = _configure(config, is_quiet=True)
    with _plain_errors(settings):
        run_main(rescore(settings, source, out))


@app.command()
def export(
    source: Annotated[Path, typer.Argument(help="A data folder, or a JSONL file that `run` wrote.")],
    out: Annotated[Path, typer.Option("--out", "-o", help="A .jsonl, .jsonl.gz or .parquet file.")],
    samples: Annotated[
        bool, typer.Option("--samples", help="A row for each training sample, not for each rollout.")
    ] = False,
    status: Annotated[list[str] | None, typer.Option(help="Only groups with this status.")] = None,
) -> None:
    """Write stored rollouts or samples as a table that `datasets` and pandas open."""
    from rollout_worker.commands.export.command import export

    with _plain_errors():
        export(source, out, samples, status or ())


@app.command()
def stats(
    file: Annotated[Path, typer.Argument(help="A file of tasks or of rollouts, or a data folder.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")] = False,
    prompt_column: Annotated[str | None, typer.Option(help="The column that holds the prompt.")] = None,
) -> None:
    """Print a file's aggregates."""
    from rollout_worker.commands.stats import show_stats

    with _plain_errors():
        show_stats(file, as_json, prompt_column)


@app.command()
def view(
    paths: Annotated[
        list[Path], typer.Argument(help="A data folder; or files, folders or globs of tasks or of rollouts.")
    ],
    config: ConfigOption = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8101,
    no_auth: NoAuthOption = False,
) -> None:
    """Serve the viewer for what is on disk."""
    from rollout_worker.commands.runtime import run_main
    from rollout_worker.commands.view import view

    settings = _configure(config, is_quiet=True) if config or _DEFAULT_CONFIG.is_file() else None
    with _plain_errors(settings):
        run_main(view(paths, settings, host, port, no_auth))


@app.command()
def init(folder: Annotated[Path, typer.Argument(help="Where to write.")] = Path()) -> None:
    """Write a working config, reward file and tasks to start from."""
    from rollout_worker.commands.init import write_starter

    with _plain_errors():
        write_starter(folder)


@app.command()
def doctor(
    config: ConfigOption = None,
    reward_runs: Annotated[
        int, typer.Option(min=0, max=1000, help="How often to run each reward on one group.")
    ] = 3,
    agent: Annotated[
        str | None,
        typer.Option(help="Check only this agent: run it on scripted replies, with no model server."),
    ] = None,
    tasks: Annotated[
        Path | None, typer.Option(help="With --agent: a task file, whose first task it gets.")
    ] = None,
) -> None:
    """Check the servers, tokenizer, template, tools and rewards before a run."""
    from rollout_worker.commands.doctor import examine, examine_agent
    from rollout_worker.commands.runtime import run_main

    settings = _configure(config, is_quiet=True)
    with _plain_errors(settings):
        if tasks and agent is None:
            raise SetupError("--tasks is only for --agent")
        check = examine(settings, reward_runs) if agent is None else examine_agent(settings, agent, tasks)
        if not run_main(check):
            raise typer.Exit(1)


def main() -> None:
    try:
        app(prog_name="rollout-worker")
    except SystemExit as exiting:
        _exit_despite_threads(exiting.code if isinstance(exiting.code, int) else 1)
        raise


def _exit_despite_threads(code: int) -> None:
    """Python would wait for ever for a hung thread that users' code started."""
    timer = threading.Timer(_EXIT_HANDLERS_S, os._exit, [code])
    timer.daemon = True
    timer.start()
