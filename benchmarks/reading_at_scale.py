"""How reading grows with rows, workers and files.

python -m benchmarks.reading_at_scale
"""

import pickle
import resource
import subprocess
import sys
import tempfile

import psutil
import pyarrow as pa

import sparktf
from benchmarks.measuring import report, seconds, session
from sparktf.io._parquet._source import File, ParquetSource


def read_once(converter):
    """In a process of its own, whose peak memory is then this epoch's."""
    from benchmarks.reading import consume

    dataset = converter.dataset(4096, shuffle=True)
    print(
        seconds(lambda: consume(dataset)), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
    )


def rows_and_workers(folder):
    from benchmarks.reading import WIDE

    found = []
    for rows in (1_000_000, 10_000_000):
        converter = sparktf.make_spark_converter(
            session().range(0, rows, 1, 5).selectExpr(*WIDE), cache_dir=folder
        )
        command = [sys.executable, "-m", "benchmarks.reading_at_scale", "child"]
        found.append(
            [
                float(n)
                for n in subprocess.check_output(command, input=pickle.dumps(converter)).split()
            ]
        )
        report(f"{rows} rows: {found[-1][0]:.2f} s, peak {found[-1][1]:.0f} MB")
    report(
        f"ten times the rows: {found[1][0] / found[0][0]:.1f}x the time, "
        f"{found[1][1] / found[0][1]:.2f}x the memory"
    )
    total, shares = sum(file.size for file in converter._source.files), []
    for worker in range(8):
        source = pickle.loads(pickle.dumps(converter))._source
        before = psutil.Process().io_counters().read_chars
        for piece in source.pieces(worker, 8, 0):
            list(source.read(piece, source.schema.names, 1 << 16))
        shares.append((psutil.Process().io_counters().read_chars - before) * 8 / total)
    report(f"of 8 workers, the busiest reads {max(shares):.2f}x its share of the bytes")


def planning():
    files = [
        File(f"part-{at:06d}.parquet", 1 << 27, 0, (100_000 + at % 7,) * 4) for at in range(100_000)
    ]
    source = ParquetSource("s3://lake/table", pa.schema([("x", pa.int64())]), {}, files)
    handle = pickle.dumps(source)
    one = seconds(lambda: pickle.loads(handle).pieces(999, 1000, 0))
    everyone = seconds(lambda: [source.pieces(worker, 1000, 0) for worker in range(1000)])
    report(
        f"100,000 files: a handle of {len(handle) >> 10} KB; "
        f"one worker plans in {one:.2f} s, 1,000 in turn in {everyone:.1f} s"
    )


if __name__ == "__main__":
    if sys.argv[1:] == ["child"]:
        read_once(pickle.load(sys.stdin.buffer))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            rows_and_workers(scratch)
        planning()
