"""The least that a typer program must do for each kind of command: `python floors.py KIND [NUMBER]`."""

import typer

app = typer.Typer()


@app.command()
def main(kind: str, number: int = 0):
    if kind == "json":
        import json

        fields = dict.fromkeys("abcdefghijklmnopqrstuvwxyz")  # as many as a job's line has
        print(json.dumps([fields | {"id": row, "name": f"run-{row}", "at": row / 7} for row in range(number)]))
    elif kind == "rows":
        for row in range(number):
            print(f"{row:>7}  {row % 20:<10}  {f'run-{row}':<16}  {row / 7:.1f}G  {row // 60}m{row % 60:02}s  waits")
    elif kind == "picture":
        from matplotlib.figure import Figure

        figure = Figure(figsize=(11, 3))
        figure.subplots(1, 2)
        figure.savefig("floor.png", dpi=192)
    elif kind == "driver":
        import subprocess
        import sys

        # In a child, since a driver can hang.
        subprocess.run([sys.executable, "-c", "import pynvml; pynvml.nvmlInit()"], check=True)
    elif kind == "screen":
        from textual.app import App
        from textual.widgets import Static

        type("Screen", (App,), {"compose": lambda _: [Static("waiting")]})().run()
    else:
        print(kind)


app()
