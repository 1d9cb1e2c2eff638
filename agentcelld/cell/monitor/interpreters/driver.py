# mypy: ignore-errors
# ruff: noqa: UP031
"""The program that a cell's own Python runs for a session. It is never imported, and has to suit any Python from 3.5.

A request is a line `SIZE LIMIT` and then the code. A report is a line `STATUS FLAGS SIZE...` and then the value, the
error and each image. The flags say: 1 there is a value, 2 there is an error, 4 one was cut, 8 images were left out.
"""

import sys

# The working folder may have files that are named like these modules.
search_path, sys.path = sys.path, [folder for folder in sys.path if folder]
try:
    import __future__

    import ast
    import io
    import linecache
    import os
    import signal
    import traceback
    import types
finally:
    sys.path = search_path

BACKEND = "agentcell_plots"
FUTURES = sum(
    getattr(__future__, name).compiler_flag for name in __future__.all_feature_names if name != "nested_scopes"
)
AWAIT, COROUTINE = getattr(ast, "PyCF_ALLOW_TOP_LEVEL_AWAIT", 0), 0x80


class Plots:
    """Imports a matplotlib backend whose `show` keeps the figures, and makes that the default."""

    def __init__(self):
        self.images = []

    def find_spec(self, name, path=None, target=None):
        if name == BACKEND:
            from importlib.machinery import ModuleSpec

            return ModuleSpec(name, self)
        # By the environment it would reach subprocesses too, which could not import it.
        if name == "matplotlib.pyplot" and "MPLBACKEND" not in os.environ:
            settings = getattr(sys.modules.get("matplotlib"), "rcParams", None)
            if settings is not None and not isinstance(dict.get(settings, "backend"), str):
                settings["backend"] = "module://" + BACKEND
        return None

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        from matplotlib.backend_bases import FigureManagerBase
        from matplotlib.backends.backend_agg import FigureCanvasAgg

        module.FigureCanvas, module.FigureManager = FigureCanvasAgg, FigureManagerBase
        module.show = lambda *args, **kwargs: self.collect()

    def collect(self):
        pyplot = sys.modules.get("matplotlib.pyplot")
        if hasattr(pyplot, "get_fignums"):
            try:
                for number in pyplot.get_fignums():
                    file = io.BytesIO()
                    pyplot.figure(number).savefig(file, format="png")
                    self.images.append(file.getvalue())
            finally:
                pyplot.close("all")

    def add_picture_of(self, value):
        """By IPython's convention, which Pillow's images follow."""
        if hasattr(type(value), "_repr_png_"):
            image = value._repr_png_()
            if isinstance(image, bytes):
                self.images.append(image)


class Driver:
    def __init__(self):
        first, self.signal, self.most_images = map(int, sys.stdin.buffer.readline().split())
        self.requests, self.reports = open(self.move_up(0, first + 3), "rb"), self.move_up(1, first + 4)  # noqa: SIM115
        self.streams = list(enumerate(range(first, first + 3)))
        for _, fd in self.streams:
            os.set_inheritable(fd, False)
        self.pid, self.count, self.futures, self.interrupts = os.getpid(), 0, 0, 0
        self.is_running, self.loop, self.plots = False, None, Plots()
        self.main = types.ModuleType("__main__")
        self.main.__builtins__ = sys.modules["builtins"]
        self.original_main, sys.modules["__main__"] = sys.modules["__main__"], self.main
        self.files = [None, None, None]
        sys.argv = [""]
        sys.meta_path.insert(0, self.plots)
        signal.signal(self.signal, self.on_interrupt)
        signal.signal(signal.SIGINT, self.on_interrupt)

    def move_up(self, fd, to):
        os.dup2(fd, to, inheritable=False)
        return to

    def restore_streams(self):
        """A step may have closed or redirected them."""
        for number, fd in self.streams:
            os.dup2(fd, number)
            if self.files[number] is None or is_closed(self.files[number]):
                raw = io.FileIO(number, "w" if number else "r", closefd=False)
                file = raw if number else io.BufferedReader(raw)
                self.files[number] = io.TextIOWrapper(file, "utf-8", "backslashreplace", write_through=True)
                name = ("stdin", "stdout", "stderr")[number]
                self.files[number].mode = "w" if number else "r"
                setattr(sys, name, self.files[number])
                setattr(sys, "__%s__" % name, self.files[number])

    def on_interrupt(self, number, frame):
        if os.getpid() != self.pid:
            raise KeyboardInterrupt
        if not self.is_running:
            return
        self.interrupts += number == self.signal
        if self.interrupts > 2:  # The step catches it. So it is raised again at the next line, which is in the handler.
            sys.settrace(lambda *_: None)
            while frame:
                if frame.f_globals is self.main.__dict__:
                    frame.f_trace = raise_again
                frame = frame.f_back
        raise KeyboardInterrupt

    def compile(self, source, name, mode):
        code = compile(source, name, mode, self.futures | AWAIT, True)
        self.futures |= code.co_flags & FUTURES
        return code

    def compile_step(self, source, name):
        """Return its statements and then any last expression, as code."""
        if (
            "\n" not in source and "\r" not in source and ";" not in source
        ):  # One statement needs no tree, which is slow.
            try:
                return [self.compile(source, name, "eval")]
            except SyntaxError:
                pass
            if "*" not in source:  # `*a, b` is an expression only as a statement.
                return [self.compile(source, name, "exec")]
        tree = compile(source, name, "exec", ast.PyCF_ONLY_AST | self.futures | AWAIT, True)
        last = [ast.Expression(tree.body.pop().value)] if tree.body and isinstance(tree.body[-1], ast.Expr) else []
        return [self.compile(tree, name, "exec")] + [self.compile(one, name, "eval") for one in last]

    def evaluate(self, code):
        value = eval(code, self.main.__dict__)
        if not (AWAIT and code.co_flags & COROUTINE):
            return value
        import asyncio

        self.loop = self.loop or asyncio.new_event_loop()
        task = self.loop.create_task(value)
        try:
            return self.loop.run_until_complete(task)
        finally:
            task.cancel()

    def execute(self, source):
        """Return the repr of the last expression, or None."""
        self.count += 1
        name, source = "<step %d>" % self.count, source.decode().lstrip("\ufeff")
        linecache.cache[name] = len(source), None, source.splitlines(True), name
        linecache.cache.pop("<step %d>" % (self.count - 10000), None)
        value = None
        for code in self.compile_step(source, name):
            value = self.evaluate(code)
        if value is None:
            return None
        self.plots.add_picture_of(value)
        return repr(value)

    def step(self, source):
        status, value, error = 0, None, None
        try:
            try:
                self.interrupts, self.is_running = 0, True
                try:
                    value = self.execute(source)
                finally:
                    if "matplotlib.pyplot" in sys.modules:
                        self.plots.collect()
            finally:
                self.is_running = False
        except BaseException as caught:
            self.is_running, status = False, 1
            if isinstance(caught, SystemExit):
                status = int(caught.code or 0) if isinstance(caught.code, (int, type(None))) else 1
            error = describe(caught)
        if self.interrupts > 2:
            sys.settrace(None)
        for file in (sys.stdout, sys.stderr):
            try:
                file.flush()
            except Exception:
                pass
        if os.getpid() != self.pid:  # The step has forked, and this is the child.
            os._exit(status & 255)
        return status & 255, value, error

    def report(self, status, value, error, limit):
        flags, parts = (value is not None) + 2 * (error is not None), []
        for text in (value, error):
            data = text.encode("utf-8", "backslashreplace") if text else b""
            if len(data) > limit:
                flags, data = flags | 4, data[: limit - limit // 2] + data[len(data) - limit // 2 :]
            parts.append(data)
        room = self.most_images
        while self.plots.images:
            image = self.plots.images.pop(0)
            if len(image) > room or len(parts) == 66:
                flags |= 8
            else:
                room -= len(image)
                parts.append(image)
        head = "%d %d %s\n" % (status, flags, " ".join([str(len(part)) for part in parts]))
        data = head.encode() + b"".join(parts)
        while data:
            data = data[os.write(self.reports, data) :]

    def serve(self):
        self.restore_streams()
        os.write(self.reports, b"\0ready\n")
        for line in iter(self.requests.readline, b""):
            size, limit = map(int, line.split())
            status, value, error = self.step(self.requests.read(size))
            self.restore_streams()
            self.report(status, value, error, limit)


def is_closed(file):
    try:
        return file.closed
    except ValueError:  # Its buffer has been detached.
        return False


def raise_again(frame, event, argument):
    if event == "line":
        raise KeyboardInterrupt
    return raise_again


def describe(error):
    """The traceback, without this program's own frames."""
    try:
        lines = traceback.format_exception(type(error), error, error.__traceback__)
        lines = [line for line in lines if not line.startswith('  File "<agentcell>"')]
        return "".join(lines).rstrip("\n")
    except BaseException:
        return type(error).__name__


if __name__ == "agentcell":
    Driver().serve()
