"""Write a frozen graph to try mmrt on: MobileNetV2 with seeded weights, from "image" to "logits" and "probabilities".

python -m examples.mobilenet frozen.pb
"""

import argparse

from benchmarks.mobilenet import mobilenet_v2

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path")
    mobilenet_v2().save(parser.parse_args().path)
