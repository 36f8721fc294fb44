"""`keepstep export`: writes a checkpoint as a Hugging Face model folder, or as a PEFT adapter.

`main` has the steps of an export. `weights` reads a checkpoint's weights, averaged or merged. `decoder` and `external`
give them the names and layout that transformers expects, for our decoder and for other models. `weight_files`, `peft`
and `tokenizer` write the files, and `check` loads the result to compare its logits with the run's.
"""
