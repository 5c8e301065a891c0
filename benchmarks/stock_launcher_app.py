"""The least Hydra application over megasweep's own config, for Hydra's submitit launcher."""

import hydra
from omegaconf import DictConfig


@hydra.main(config_path="pkg://megasweep.conf", config_name="config", version_base="1.3")
def main(config: DictConfig) -> None:
    print(config.train.seed)


if __name__ == "__main__":
    main()
