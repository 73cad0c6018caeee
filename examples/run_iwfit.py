"""Pre-train on a source, fine-tune on a target with IW-Fit, and save a model folder.

    accelerate launch examples/run_iwfit.py --model_name_or_path lstm --source A --target B --output_dir out

With no arguments it runs offline on a small synthetic sample. `--help` lists the flags, and `iwfit train` is the same.
"""

from iwfit_hf import InstanceWeightedTrainer, TransferJob


def main():
    # Checks the flags and the output folder, reads and splits the data, and builds the model and its tokenizer.
    job = TransferJob.from_command_line()
    job.pretrain()

    def build_trainer(arguments):
        # These are the stock Trainer's arguments: add callbacks here, or use a subclass of your own.
        return InstanceWeightedTrainer(**arguments, weighting=job.weighting, finetuning=job.finetuning)

    job.cross_validate(build_trainer)  # on a small file, or with --folds: trains and scores a model for each fold

    trainer = build_trainer(job.trainer_arguments())
    accuracy_before = job.test_accuracy(trainer)
    trainer.train(job.checkpoint)  # ends with the epoch that was best on held-out rows

    job.finish(trainer, accuracy_before)


if __name__ == "__main__":
    main()
