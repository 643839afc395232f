from . import app

app(prog_name="cutlass-tune")
