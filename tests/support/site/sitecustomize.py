"""Injects a test's fault script into the server's processes, from outside the product."""

import os
import sys

if os.environ.get("FAULT_DIR"):
    import ctypes
    import functools
    import importlib.util
    import signal
    import threading
    import time
    from pathlib import Path

    folder = Path(os.environ["FAULT_DIR"])
    entries = {
        "shard.main:main": "shard",
        "launcher.router.main:main": "router",
        "launcher.preflight.main:main": "preflight",
        "launcher.router.helpers.main:main": "helper",
    }
    role = entries.get(sys.orig_argv[-1], "other")

    class Hook:
        """Calls `before()` when a module is about to be imported, and `after(module)` once it has been."""

        def __init__(self, module, before=None, after=None):
            self.module = module
            self.before = before
            self.after = after
            if module not in sys.modules:
                sys.meta_path.insert(0, self)
            elif before:
                raise RuntimeError(f"{module} has been imported already; this fault needs a server that is not forked")
            else:
                after(sys.modules[module])

        def find_spec(self, name, *_):
            if name != self.module:
                return None
            self.module = None
            if self.before:
                self.before()
            spec = importlib.util.find_spec(name)
            execute = spec.loader.exec_module
            if self.after:
                spec.loader.exec_module = lambda module: (execute(module), self.after(module))
            return spec

    def on_import(module):
        return lambda action: Hook(module, before=action)

    def around(target):
        """Decorates fault(original, *arguments), which replaces module:function or module:Class.method."""
        module, _, path = target.partition(":")
        *owners, name = path.split(".")

        def replace(fault, loaded):
            owner = functools.reduce(getattr, owners, loaded)
            original = getattr(owner, name)

            def faulty(*arguments, **options):
                return fault(original, *arguments, **options)

            setattr(owner, name, faulty)
            if not owners and module.startswith(("shard", "launcher")):
                rebind(name, original, faulty)

        return lambda fault: Hook(module, after=functools.partial(replace, fault))

    def rebind(name, original, replacement):
        """In a forked process, other modules of the product have imported the function by name already."""
        for module_name, module in list(sys.modules.items()):
            if module_name.startswith(("shard", "launcher")) and vars(module).get(name) is original:
                setattr(module, name, replacement)

    def triggered(name="go"):
        """True once, in one process, after the test has pulled the trigger."""
        try:
            (folder / name).unlink()
        except FileNotFoundError:
            return False
        return True

    def once(name="once"):
        """True the first time, in whichever process."""
        try:
            (folder / name).touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    def crash(number):
        signal.raise_signal(number)

    def hang_holding_the_gil():
        while True:
            ctypes.PyDLL(None).sleep(3600)

    def hang_beside_a_ticking_thread():
        def tick():
            while True:
                print("still alive", flush=True)
                time.sleep(0.1)

        threading.Thread(target=tick, daemon=True).start()
        threading.Event().wait()

    def callers_variable(name):
        frame = sys._getframe()
        while name not in frame.f_locals:
            frame = frame.f_back
        return frame.f_locals[name]

    def rank():
        return callers_variable("assignment").rank

    def progress():
        return callers_variable("supervisor").progress

    exec(compile((folder / "fault.py").read_text(), "fault.py", "exec"))
