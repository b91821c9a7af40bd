"""Run a preset from text to chat: data, tokenizer, a model for each objective, their table, fine-tuning and the page.

Presets: demo (minutes on a CPU, generated data), laptop (an hour on a CPU, real text), gpu (depth 12) and
node (depth 24), or a TOML file of your own. Run it again after a failure: finished stages are skipped.

bash speedrun.sh node --dry-run --gpu h100 --nproc 8   # the budget, on any machine
bash speedrun.sh node --rehearse                       # a few steps of every stage
bash speedrun.sh node --set base_train.depth=20
bash speedrun.sh gpu --init-from karpathy/nanochat-d34 # convert a published model instead of training from nothing
"""

import argparse
import importlib
import os
import shlex
import sys
from dataclasses import fields
from functools import partial
from pathlib import Path

import torch

from nanochat.checkpoint import catalog, standalone
from nanochat.common import invocation
from nanochat.common.configs import config_path, read_layers
from nanochat.common.errors import UserError, command, suggest
from nanochat.common.files import base_dir, json_digest, write_json
from nanochat.common.flags import Parser, comma_list, natural, positive
from nanochat.common.gpus import GPUS
from nanochat.data.readers import HUB
from nanochat.objectives import OBJECTIVES
from nanochat.pipeline import speedrun
from nanochat.pipeline.request import Commands, SpeedrunRequest
from nanochat.pipeline.schedule import make_schedule
from nanochat.pipeline.stage import module_name
from scripts import base_train, chat_web
from tasks import custom, graded, standard

OWN_DIRS = "~/.cache/nanochat-diffusion"


def build_parser() -> Parser:
    """The last three flags are meant for a preset's [speedrun] table."""
    parser = Parser("speedrun", __doc__)
    add = parser.add_argument
    add("preset", nargs="?", metavar="PRESET", help="by default node on 8 GPUs, gpu on fewer and demo on none")
    add("--objectives", type=comma_list, metavar="A,B", help="by default ar,diffusion, or all with --recipe best")
    add(
        "--recipe",
        choices=("plain", "best"),
        help="best: each objective's best, at AR's FLOPs; by default plain, or best with --init-from",
    )
    add("--init-from", metavar="MODEL", help="convert this AR model: a hub repository, a folder or a tag")
    add("--rl", action="store_true", help="add RL after fine-tuning")
    add(
        "--data",
        nargs="+",
        metavar="PATH",
        help="train on these files, folders or hf: data sets instead of the preset's text",
    )
    add("--text-field", help="the field of --data that has the text")
    add("--chat-data", nargs="+", metavar="FILE", help="fine-tune on these conversations instead of the preset's")
    add("--eval-bundle", metavar="PATH", help="the tasks, as a zip or a folder; by default CORE's are downloaded")
    add("--nproc", type=positive, help="ranks; by default as many GPUs as divide the batch")
    add("--device-batch-size", type=positive, help="rows per device and pass; lower it if memory runs out")
    instead = parser.add_mutually_exclusive_group()
    instead.add_argument("--dry-run", action="store_true", help="print the plan and its budget, and stop")
    instead.add_argument("--rehearse", action="store_true", help="run a few steps of every stage, and project the run")
    add("--resume", action="store_true", help="changes nothing: a speedrun always goes on from where it stopped")
    add("--gpu", metavar="NAME", help=f"with --dry-run, plan for --nproc of this card: {', '.join(GPUS)}")
    add("--json", metavar="FILE", help="with --dry-run or --rehearse, also write the budget here")
    add("--own-base-dir", action="store_true", help=f"unless NANOCHAT_BASE_DIR is set, work in {OWN_DIRS}/PRESET")
    add("--fp8-on-hopper", action="store_true", help="pretrain in fp8 on such a card, if torchao is installed")
    add("--world-documents", type=natural, default=0, help="generate this many documents instead of downloading")
    return parser


def default_preset(args: argparse.Namespace) -> str:
    gpus = (args.nproc or 1) if args.gpu else torch.cuda.device_count()
    if gpus >= 8:
        return "node"
    return "gpu" if gpus else "demo"


def parse(argv: list[str]) -> argparse.Namespace:
    first = build_parser().parse(argv)
    parser = build_parser()
    parser.set_defaults(config=first.preset or first.config or default_preset(first))
    args = parser.parse(argv)
    if not args.objectives:
        args.objectives = list(OBJECTIVES) if args.recipe == "best" else ["ar", "diffusion"]
        if args.init_from:  # the parent is the AR model
            args.objectives.remove("ar")
    for objective in args.objectives:
        if objective not in OBJECTIVES:
            raise UserError(f"--objectives has the unknown name {objective!r}. {suggest(objective, OBJECTIVES)}")
    if args.gpu and not args.dry_run:
        raise UserError("--gpu plans for another machine, and runs nothing. Add --dry-run, or drop --gpu.")
    if args.json and not (args.dry_run or args.rehearse):
        raise UserError("--json writes a budget. Add --dry-run or --rehearse, or drop --json.")
    return args


def outside_parent(name: str | None) -> list[str]:
    """The folder or the repository that --init-from names. A tag is none, for it is looked up in the base directory."""
    if name is None:
        return []
    place, _ = catalog.split_source(catalog.split_name(name)[0])
    if standalone.holds_model(place):
        return [str(Path(place).expanduser().resolve())]
    return [place] if "/" in place else []


def choose_base_dir(request: SpeedrunRequest, own_base_dir: bool) -> None:
    """Other text, or another tokenizer, must not end up where a full-size run would pick it up."""
    sources = [path if path.startswith(HUB) else str(Path(path).resolve()) for path in request.data or []]
    overrides = read_layers(request.config, request.set)[1:]  # by a file that extends another, or by --set
    changes = [
        layer.tables[name] for layer in overrides for name in ("data_import", "tok_train") if name in layer.tables
    ]
    differences = [*sources, *map(str, changes), *outside_parent(request.init_from)]
    if os.environ.get("NANOCHAT_BASE_DIR") or not (own_base_dir or differences):
        return
    name = config_path(request.config).stem
    if differences:
        name += f"-{json_digest(differences)[:8]}"
    os.environ["NANOCHAT_BASE_DIR"] = str(Path(OWN_DIRS, name).expanduser())


def parse_command(name: str, flags: list[str]) -> argparse.Namespace:
    """By that command's own parser, so that the speedrun refuses whatever the stage would."""
    return importlib.import_module(module_name(name)).build_parser().parse(flags)


COMMANDS = Commands(
    parse=parse_command,
    parse_pretraining=base_train.parse,
    read_conversations=custom.sft_mixtures,
    read_questions=graded.own,
    has_chat_set=standard.is_downloaded,
    download_chat_set=standard.ChatSet,
)


def offer_chat(models: list[str]) -> None:
    """From a terminal, serve the page. Otherwise only say how."""
    flags = [word for name in models for word in ("-g", name)]
    print(f"To use these models with other commands:\n  export NANOCHAT_BASE_DIR={shlex.quote(str(base_dir()))}")
    print(f"To chat with them:\n  {shlex.join([sys.executable, '-m', 'scripts.chat_web', *flags])}")
    if sys.stdin.isatty() and sys.stdout.isatty():
        chat_web.serve_models(models)


@command
def main(argv: list[str] | None) -> None:
    """Print the plan, rehearse it or run it."""
    argv = sys.argv[1:] if argv is None else argv
    args = parse(argv)
    request = SpeedrunRequest(**{field.name: getattr(args, field.name) for field in fields(SpeedrunRequest)})
    bench_home = base_dir()
    choose_base_dir(request, args.own_base_dir)
    plan = partial(make_schedule, request, COMMANDS, bench_home)
    if args.dry_run:
        budget = speedrun.dry_run(plan)
    elif args.rehearse:
        budget = speedrun.rehearse(plan, shlex.join(["bash", "speedrun.sh", *argv]))
    else:
        offer_chat(speedrun.run(plan, invocation.with_config(build_parser(), args)).served)
        return
    if args.json:
        write_json(Path(args.json), budget)


if __name__ == "__main__":
    main()
