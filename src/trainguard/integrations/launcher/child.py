"""The main module of each process that a script starts. It becomes the script again."""

if __name__ in ("__main__", "__mp_main__"):
    # The script gets these globals, so this module must leave no name of its own in them.
    __import__("trainguard.integrations.launcher.script", fromlist=["run"]).run_again(globals())
