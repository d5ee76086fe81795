import argparse

from ds_attn.cli.bench import add_arguments, run

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="ds-attn bench")
    add_arguments(parser)
    raise SystemExit(run(parser.parse_args()))
