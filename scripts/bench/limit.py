"""A call in a new process, which is ended with all its children if it takes too long."""

import gc
import multiprocessing
import os
import signal
import tempfile
from contextlib import suppress


class NoResult(Exception):
    """The call hung, crashed or raised."""


def limited(seconds, function, *arguments, **environment):
    context = multiprocessing.get_context("forkserver")
    answers, answer = context.Pipe(duplex=False)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        environment = {**os.environ, **environment, "TMPDIR": scratch}
        process = context.Process(target=_call, args=(answer, environment, function, arguments))
        process.start()
        answer.close()
        try:
            if not answers.poll(seconds):
                raise NoResult(f"hung: ended after {seconds:.0f} s")
            result = answers.recv()
        except EOFError:
            raise NoResult("crashed") from None
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()
            process.join()
    if isinstance(result, NoResult):
        raise result
    return result


def _call(answer, environment, function, arguments):
    # A group of its own, so that its workers end with it.
    os.setpgrp()
    os.environ.update(environment)
    tempfile.tempdir = None
    # Until it has freed one large block, as any trainer has, glibc maps and unmaps every batch.
    # That costs some loaders more than all their own work.
    bytes(30 << 20)
    # Or the full collection that the imports have made due, 0.2 s, falls on whoever trips it.
    gc.collect()
    try:
        answer.send(function(*arguments))
    except Exception as error:
        answer.send(NoResult(f"failed: {error!r:.300}"))
