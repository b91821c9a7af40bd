"""Turn your own text into the base directory's shards.

Takes .parquet, .jsonl, .txt and .md files in UTF-8, and folders of them. The loader drops whatever lies past
the context, so long documents are cut at paragraphs: set --max-chars to about 3 or 4 times the context.
"""

from nanochat import units
from nanochat.data import importer, readers, shards
from nanochat.errors import command
from nanochat.flags import Parser, positive


def build_parser() -> Parser:
    parser = Parser("data_import", __doc__)
    parser.add_argument("paths", nargs="+", metavar="PATH", help="files and folders")
    parser.add_argument("--text-field", default="text", help="the field or column that has the text")
    parser.add_argument("--max-chars", type=positive, default=8000, help="the longest piece of a document")
    return parser


@command
def main(argv: list[str] | None) -> None:
    args = build_parser().parse(argv)
    files, others = readers.list_files(args.paths)
    if importer.is_imported(importer.describe_files(files, args.text_field, args.max_chars)):
        print(f"These files are already in {shards.read_dir()}")
        return
    if others:
        print(f"Skipping {len(others)} file(s) of other kinds, such as {others[0]}")
    counts = importer.import_files(files, args.text_field, args.max_chars)
    print(f"Read {counts['documents']} document(s), {counts['empty']} of them empty, from {len(files)} file(s)")
    for split in ("train", "val"):
        print(f"{split}: {counts[split]['pieces']} pieces, {units.count(counts[split]['chars'])} characters")
    print(f"Written to {shards.write_dir()}")


if __name__ == "__main__":
    main()
