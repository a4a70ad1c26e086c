from .integrations.cli.main import main

main(prog_name="fx-inplace-fix")
