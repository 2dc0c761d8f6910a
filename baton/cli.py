"""The `baton` command."""

import json
import os
import shlex
import sys
from importlib.metadata import version
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

from baton.errors import ClusterLost, NoRoom, StartError
from baton.launch.settings import config_reader, load_config
from baton.placement.machine import Machine
from baton.stages.kinds import stage_names

app = typer.Typer(
    help="An inference server for models that answer in stages.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _show_version(is_asked: bool) -> None:
    if is_asked:
        typer.echo(f"baton {version('baton')}")
        raise typer.Exit()


@app.callback()
def options(
    _: Annotated[bool, Option("--version", callback=_show_version, is_eager=True, help="Show the version.")] = False,
) -> None:
    """Declares the options that come before a command."""


STAGES = ", ".join(stage_names())
Models = Annotated[
    list[str] | None,
    Argument(metavar="[[NAME=]MODEL]...", help="A hub id or a folder. Without any, four small models."),
]
Dtype = Annotated[str | None, Option(show_default="auto", help="auto, float32, bfloat16 or float16.")]
Device = Annotated[str | None, Option(show_default="auto", help="auto, cpu or cuda.")]
Quantization = Annotated[str | None, Option(help="int8 or fp8: hold the weights in 8 bits, for half the memory.")]
Replicas = Annotated[list[str] | None, Option(metavar="STAGE=N", help=f"Repeatable; STAGE is one of {STAGES}.")]
NoAuth = Annotated[bool, Option("--no-auth", help="Need no key, even where other machines can reach the server.")]
ConfigFile = Annotated[Path | None, Option(metavar="FILE.yaml", help="Settings, which flags override.")]


@app.command()
def serve(
    models: Models = None,
    host: Annotated[str | None, Option(show_default="127.0.0.1", help="The address to listen on.")] = None,
    port: Annotated[int | None, Option(show_default="8000", help="0 takes any free port.")] = None,
    dtype: Dtype = None,
    device: Device = None,
    quantization: Quantization = None,
    api_key: Annotated[str | None, Option(help="The key that clients must send; also BATON_API_KEY.")] = None,
    no_auth: NoAuth = False,
    replicas: Replicas = None,
    config: ConfigFile = None,
    address: Annotated[str | None, Option(help="A Ray cluster to use in place of a private one.")] = None,
    no_check: Annotated[bool, Option("--no-check", help="Start even if `baton check` would fail.")] = False,
    verbose: Annotated[bool, Option("--verbose", help="Show the logs of Ray, vLLM and uvicorn.")] = False,
) -> None:
    """Serve models behind an OpenAI-compatible API."""
    flags = {"host": host, "port": port, "api_key": api_key, "address": address}
    computing = {"dtype": dtype, "device": device, "quantization": quantization}
    switches = {"verbose": verbose or None, "no_auth": no_auth or None, "check": False if no_check else None}
    read_config = config_reader(config, models or [], replicas or [], flags | computing | switches)
    settings = read_config()
    from baton.launch.serve import launch

    launch(settings, say=typer.echo, reread=read_config if config else None)


@app.command()
def run(
    model: Annotated[str, Argument(metavar="[NAME=]MODEL", help="A hub id or a folder.")],
    input: Annotated[Path, Option(metavar="FILE", help="OpenAI's batch lines, or one prompt a line.")],
    output: Annotated[Path, Option(metavar="FOLDER", help="For results.jsonl, pictures and sound.")],
    task: Annotated[
        Literal["draw", "speak", "chat", "transcribe", "embed"] | None,
        Option(help="For plain prompts; by default, the first of these that the model can do."),
    ] = None,
    fields: Annotated[str, Option(metavar="JSON", help="Defaults for each request.")] = "{}",
    concurrency: Annotated[int, Option(min=1, max=4096, help="Requests under way at once.")] = 128,
    dtype: Dtype = None,
    device: Device = None,
    quantization: Quantization = None,
    replicas: Replicas = None,
) -> None:
    """Answer a file of requests, without a client. Run again, it goes on where it was."""
    from baton.launch.batch.run import Batch, run_batch
    from baton.launch.process import as_flags

    flags = as_flags({"dtype": dtype, "device": device, "quantization": quantization, "replicas": replicas})
    try:
        failed = run_batch(Batch(model, input, output, task, _json_object(fields), concurrency), flags)
    except KeyboardInterrupt:
        typer.echo("Stopped. The same command goes on where it was.", err=True)
        raise
    raise typer.Exit(1 if failed else 0)


def _json_object(fields: str) -> dict[str, Any]:
    try:
        return {**json.loads(fields)}
    except (ValueError, TypeError):
        raise StartError("--fields must be a JSON object") from None


@app.command(context_settings={"allow_extra_args": True})
def node(
    context: typer.Context,
    head: Annotated[bool, Option("--head", help="Begin a new cluster.")] = False,
    address: Annotated[str | None, Option(metavar="HOST:PORT", help="Join the cluster of this head.")] = None,
    group: Annotated[list[str] | None, Option(help="Repeatable; a name in the file's cluster.groups.")] = None,
    ip: Annotated[str | None, Option(show_default="that of its name", help="This node's address.")] = None,
    port: Annotated[int, Option(help="With --head: where other nodes join.")] = 6379,
    drain_seconds: Annotated[
        float, Option(min=0, max=86400, help="With --address: for replicas, after SIGTERM.")
    ] = 120,
    serve: Annotated[Path | None, Option(metavar="FILE.yaml", help="Also serve this, with the gateway here.")] = None,
    no_auth: NoAuth = False,
) -> None:
    """Run one node of a cluster. Options after `--` go to `ray start`."""
    if head == bool(address):
        raise StartError("Give either --head or --address")
    read_config = config_reader(serve, [], [], {"no_auth": no_auth or None}) if serve else None
    from baton.launch.node import Node, run_node

    run_node(Node(address, port, ip, group or [], drain_seconds, context.args), read_config, say=typer.echo)


@app.command()
def check(
    models: Models = None,
    gpus: Annotated[str | None, Option(help="Such as l40s, 2xh100 or 2x80 (GB), in place of this machine's.")] = None,
    dtype: Dtype = None,
    device: Device = None,
    quantization: Quantization = None,
    replicas: Replicas = None,
    config: ConfigFile = None,
) -> None:
    """Tell whether models will load and fit, without reading or fetching their weights."""
    computing = {"dtype": dtype, "device": device, "quantization": quantization}
    settings = load_config(config, models or [], replicas or [], computing)
    from baton.launch.check import check as check_models

    if gpus:
        check_models(settings, Machine.here().with_gpus(gpus), typer.echo)
    elif settings.cluster.groups:
        check_models(settings, None, typer.echo)
    else:
        check_models(settings, Machine.here(), typer.echo, is_here=True)


@app.command()
def bench(
    names: Annotated[list[str] | None, Argument(metavar="[NAME]...", help="The rows to run; by default, all.")] = None,
    model: Annotated[
        list[str] | None, Option(help="Repeatable; served in the place of a miniature. With --url, the one to call.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON in place of a table.")] = False,
    url: Annotated[str | None, Option(help="Load this running server in place of the rows.")] = None,
    concurrency: Annotated[int, Option(min=1, help="With --url: clients at once.")] = 4,
    requests: Annotated[int | None, Option(min=1, show_default="4 a client", help="With --url: in all.")] = None,
    task: Annotated[
        Literal["chat", "draw", "speak"] | None, Option(help="With --url; by default, the model's.")
    ] = None,
    fields: Annotated[str, Option(metavar="JSON", help="With --url: more fields for each request.")] = "{}",
    api_key: Annotated[str | None, Option(envvar="BATON_API_KEY", help="With --url.")] = None,
) -> None:
    """Measure Baton against baselines on this machine, or load a running server."""
    if url is None:
        from baton.stages.runtime.environment import HUGE_PAGES

        os.environ.update(HUGE_PAGES)  # as in a replica; torch reads it at its first tensor
        from baton.bench.report import run_benchmarks

        return run_benchmarks(names or [], as_json, model or [])
    from baton.bench.load import Load, report_load

    more = _json_object(fields) | ({"model": model[-1]} if model else {})
    if names:
        raise StartError("With --url there are no rows to name: choose with --task and --model")
    report_load(url, api_key, Load(task or "", concurrency, requests or 4 * concurrency, more), as_json)


def main() -> None:
    try:
        app()
    except ClusterLost as error:
        print(f"Error: {error}", file=sys.stderr, flush=True)
        os._exit(1)  # Ray's handlers at exit would wait for its head
    except StartError as error:
        cure = error.quantization if isinstance(error, NoRoom) else None
        sys.exit(f"Error: {error}" + (f"\nIn 8 bits it would fit: {_command_with(cure)}" if cure else ""))


def _command_with(quantization: str) -> str:
    """The command that was given, with that quantization, and with a variable in the place of a key."""
    words = ["baton", *sys.argv[1:]]
    if words[1] == "node":  # which takes its settings from a file and the environment
        return f"BATON_QUANTIZATION={quantization} {shlex.join(words)}"
    shown = []
    for before, word in pairwise(["", *words]):
        if before == "--api-key":
            shown.append('"$KEY"')
        else:
            shown.append('--api-key="$KEY"' if word.startswith("--api-key=") else shlex.quote(word))
    return f"{' '.join(shown)} --quantization {quantization}"
