from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig


@hydra.main(version_base=None)
def main(config):
    Path(HydraConfig.get().runtime.output_dir, "result").write_text(str(config.seed))


main()
