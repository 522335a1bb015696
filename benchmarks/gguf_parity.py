"""Tokens and perplexity of GGUF files, beside llama.cpp's: python -m benchmarks.gguf_parity LLAMA_CPP_BIN FILE..."""

import argparse
import json
import math
import re
import subprocess
import tempfile
from pathlib import Path

from launcher.preflight.model.tokenizer.from_gguf import from_gguf
from launcher.text.codec import Codec
from shard.batch import Batch
from shard.checkpoint.errors import CheckpointError
from shard.checkpoint.gguf.reader import read_headers
from shard_kernels.cpu.native import PAGE
from shard_kernels.page_table import Span
from tests.support.local import Local, preflight

_DEFAULT_TEXT = Path(__file__).parent.parent / "tests/support/acts.txt"
_DTYPES = ("float32", "auto")
_CASE_SEPARATOR = "\n__ggml_vocab_test__\n"


def _run(program: Path, *arguments: object) -> subprocess.CompletedProcess[str]:
    command = [str(program), *map(str, arguments), "--no-escape"]
    return subprocess.run(command, capture_output=True, text=True, errors="replace", check=True)


def their_tokens(programs: Path, model: Path, text_file: Path) -> list[int]:
    result = _run(programs / "llama-tokenize", "-m", model, "-f", text_file, "--ids", "--log-disable")
    return list(json.loads(result.stdout.splitlines()[-1]))


def their_perplexity(programs: Path, model: Path, text_file: Path, options: argparse.Namespace) -> tuple[int, float]:
    """After so many chunks. The program may end before it has written its last lines."""
    sizes = ("-c", options.context, "-b", options.context, "--chunks", options.chunks, "-t", options.threads)
    result = _run(programs / "llama-perplexity", "-m", model, "-f", text_file, *sizes)
    chunks, perplexity = re.findall(r"\[(\d+)\]([\d.]+),", result.stdout)[-1]
    return int(chunks), float(perplexity)


def our_perplexity(local: Local, tokens: list[int], context: int, chunks: int) -> float:
    """As llama-perplexity has it: each chunk starts afresh, with any BOS, and only its second half is scored."""
    opening = Codec.from_plan(local.plan.model).opening_tokens
    pages = range(math.ceil(context / PAGE))
    scored_rows = range(context // 2, context - 1)
    log_likelihood = 0.0
    for start in range(0, chunks * context, context):
        chunk = opening + tokens[start + len(opening) : start + context]
        logits = local.run(Batch.of(chunk, [Span(0, context, pages)], scored_rows))
        targets = chunk[scored_rows.start + 1 :]
        log_likelihood += float(logits.log_softmax(-1)[range(len(targets)), targets].sum())
    return math.exp(-log_likelihood / (chunks * len(scored_rows)))


def compare_model(programs: Path, model: Path, text_file: Path, options: argparse.Namespace) -> str:
    if problems := preflight(model).problems:
        raise CheckpointError(*problems)
    expected_tokens = their_tokens(programs, model, text_file)
    chunks, theirs = their_perplexity(programs, model, text_file, options)
    results = []
    for dtype in _DTYPES:
        local = Local(model, {"model.dtype": dtype, "shards.threads": options.threads})
        tokens = Codec.from_plan(local.plan.model).encode(text_file.read_text())
        ours = our_perplexity(local, tokens, options.context, chunks)
        results.append(f"{dtype} {ours:.4f} ({ours / theirs - 1:+.2%})")
    verdict = "the same" if tokens == expected_tokens else "DIFFERENT"
    return f"{len(tokens):,} tokens, {verdict}; over {chunks} chunks, llama.cpp {theirs:.4f}, {', '.join(results)}"


def compare_vocabulary(programs: Path, vocabulary: Path, text_file: Path) -> str:
    """One of llama.cpp's models/ggml-vocab-*.gguf. Most have test strings beside them, with their tokens."""
    tokenizer = from_gguf(read_headers(vocabulary, lambda: None).metadata).tokenizer
    is_same = tokenizer.encode(text_file.read_text()).ids == their_tokens(programs, vocabulary, text_file)
    result = f"the text's tokens are {'the same' if is_same else 'DIFFERENT'}"
    if not Path(f"{vocabulary}.inp").exists():
        return result
    cases = Path(f"{vocabulary}.inp").read_bytes().decode().removesuffix(_CASE_SEPARATOR).split(_CASE_SEPARATOR)
    expected = [list(map(int, line.split())) for line in Path(f"{vocabulary}.out").read_text().splitlines()]
    ours = [tokenizer.encode(case, add_special_tokens=False).ids for case in cases]
    right = sum(one == other for one, other in zip(ours, expected, strict=True))
    return f"{result}, and those of {right} of {len(cases)} test strings"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", type=Path, help="the folder of llama-tokenize and llama-perplexity")
    parser.add_argument("files", type=Path, nargs="+", help="models, or vocabularies named ggml-vocab-*.gguf")
    parser.add_argument("--text", type=Path, default=_DEFAULT_TEXT)
    parser.add_argument("--context", type=int, default=512, help="tokens in a chunk")
    parser.add_argument("--chunks", type=int, default=8)
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        # Of llama.cpp's two programs, only one drops a last newline.
        text_file = Path(folder, "text.txt")
        text_file.write_text(options.text.read_text().rstrip("\n"))
        for path in options.files:
            try:
                if path.name.startswith("ggml-vocab-"):
                    result = compare_vocabulary(options.programs, path, text_file)
                else:
                    result = compare_model(options.programs, path.absolute(), text_file, options)
            except CheckpointError as error:
                result = f"refused: {error}"
            print(f"{path.name}: {result}", flush=True)


if __name__ == "__main__":
    main()
