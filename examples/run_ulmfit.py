"""ULMFiT's three stages: a general language model, its fine-tuning on the target's text, and the classifier.

    accelerate launch examples/run_ulmfit.py --general CORPUS --target DATA --size small --output_dir out

`--help` lists the flags, and `iwfit ulmfit` is the same.
"""

from iwfit_hf import InstanceWeightedTrainer, ULMFiTJob


def main():
    job = ULMFiTJob.from_command_line()
    job.pretrain()  # saves out/_stages/general and out/_stages/target, which --model_name_or_path can start from

    # job.finetuning holds the discriminative rates, the slanted triangle and gradual unfreezing.
    trainer = InstanceWeightedTrainer(**job.trainer_arguments(), weighting=job.weighting, finetuning=job.finetuning)
    accuracy_before = job.test_accuracy(trainer)
    trainer.train(job.checkpoint)

    job.finish(trainer, accuracy_before)


if __name__ == "__main__":
    main()
