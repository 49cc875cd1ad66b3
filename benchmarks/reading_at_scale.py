"""How reading grows with rows, columns, workers and files, and what checksums cost.

python -m benchmarks.reading_at_scale
"""

import collections
import pickle
import resource
import subprocess
import sys
import tempfile
import time

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

import sparktf
from benchmarks.measuring import in_turns, report, seconds, session
from sparktf.io._parquet._source import File, ParquetSource, open_file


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


def columns(folder):
    found = []
    for count in (200, 2000):
        values = [f"float(rand({at})) c{at}" for at in range(count)]
        df = session().range(0, 20_000, 1, 2).selectExpr(*values)
        converter, epochs = sparktf.make_spark_converter(df, cache_dir=folder), []
        for _ in range(3):
            dataset, times = converter.dataset(256, shuffle=True), [time.process_time()]
            for _ in range(2):
                collections.deque(dataset, maxlen=0)
                times.append(time.process_time())
            epochs.append(np.diff(times))
        found.append(np.median(epochs, axis=0))
        report(f"{count} columns: {found[-1].round(2)} s of processor time, first and second epoch")
    report(f"ten times the columns: {(found[1] / found[0]).round(1)} times that")


def checksums(folder):
    from benchmarks.reading import IMAGES, WIDE

    for name, values, rows in (("wide", WIDE, 1_000_000), ("images", IMAGES, 40_000)):
        df = session().range(0, rows, 1, 1).selectExpr(*values)
        converter = sparktf.make_spark_converter(df, cache_dir=folder)
        url, names = converter.file_urls[0], converter.columns

        def verified(url=url, names=names):
            collections.deque(open_file(url).batches(4096, names), maxlen=0)

        def plain(url=url):
            file = pq.ParquetFile(url.removeprefix("file://"))
            collections.deque(file.iter_batches(4096, use_threads=False), maxlen=0)

        took = in_turns({"verified": verified, "plain": plain}, 9)
        report(f"{name}: decoding with checksums takes {took['verified'] / took['plain']:.2f}x")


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
            for measure in (rows_and_workers, columns, checksums):
                measure(scratch)
        planning()
