"""Chat in the terminal. Type clear to start anew, and quit or exit to leave."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from nanochat import options
from nanochat.common.errors import UserError, command
from nanochat.common.flags import Parser
from nanochat.common.runtime import start_runtime
from nanochat.data.conversation import Message
from nanochat.engine import Engine, at_least, check_min_tokens
from nanochat.inference.sampling import SamplingParams
from nanochat.report import terminal


def build_parser() -> Parser:
    parser = Parser("chat_cli", __doc__, config_flag=False)
    options.add_model_flags(parser, "sft", temperature=0.6)
    options.add_decoding_flags(parser, max_tokens=256)
    parser.add_argument("-p", "--prompt", help="answer this one message, and exit")
    parser.add_argument("--system", help="a system message")
    return parser


@dataclass
class Chat:
    engine: Engine
    min_tokens: int | None
    max_tokens: int
    sampling: SamplingParams
    system: list[Message]  # one message or none
    history: list[Message] = field(default_factory=list)
    n_asked: int = 0

    def reply(self, question: str, lead: str) -> None:
        """Print the reply, and remember both. A question that is refused is not remembered."""
        sampling = replace(self.sampling, seed=self.sampling.seed + self.n_asked)  # asking again gets another reply
        self.n_asked += 1
        turns = [*self.history, {"role": "user", "content": question}]
        request, n_dropped = self.engine.chat_request(self.system + turns, self.max_tokens, sampling)
        if n_dropped and self.engine.is_chat:
            print(f"(The oldest {n_dropped} messages no longer fit the context, and were dropped.)", file=sys.stderr)
        elif n_dropped:
            print("(A base model knows no turns, so it reads only the last message.)", file=sys.stderr)
        update, _ = terminal.show(self.engine, at_least(request, self.min_tokens), lead)[-1]
        self.history = [*turns[n_dropped:], {"role": "assistant", "content": self.engine.text(update.tokens)}]


def typed_lines() -> Iterator[str]:
    """Those that are not empty, until the user leaves."""
    while True:
        try:
            line = input("\nYou: " if sys.stdin.isatty() else "").strip()
        except EOFError:
            return
        if line.lower() in ("quit", "exit"):
            return
        if line:
            yield line


def converse(chat: Chat) -> None:
    engine = chat.engine
    print(f"Chatting with {engine.name} ({engine.model.objective.title}). Type clear or quit.", file=sys.stderr)
    for line in typed_lines():
        if line.lower() == "clear":
            chat.history = []
            continue
        try:
            chat.reply(line, lead="Assistant: ")
        except UserError as error:
            print(f"error: {error}", file=sys.stderr)


@command
def main(argv: list[str] | None) -> None:
    args = build_parser().parse(argv)
    check_min_tokens(args.min_tokens or 0, args.max_tokens)
    system: list[Message] = [{"role": "system", "content": args.system}] if args.system else []
    with start_runtime(args.device_type) as runtime:
        engine = options.load(args, runtime)
        sampling = engine.sampling(**options.sampling_options(args))
        chat = Chat(engine, args.min_tokens, args.max_tokens, sampling, system)
        if args.prompt is None:
            converse(chat)
        else:
            chat.reply(args.prompt, lead="")


if __name__ == "__main__":
    main()
