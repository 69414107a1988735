//! A folder must hold one whole save, of finite numbers: at start-up, and as new weights.

use std::path::Path;

use super::*;

const INDEX: &str = "model.safetensors.index.json";

fn llama() -> Checkpoint {
    Checkpoint::new(json!({}))
}

/// Writes `count` shards, and returns their index.
fn write_shards(folder: &Path, count: usize) -> Value {
    let tensors: Vec<_> = llama().tensors.into_iter().collect();
    let mut index = json!({"weight_map": {}});
    for (number, shard) in (1..).zip(tensors.chunks(tensors.len().div_ceil(count))) {
        let file = format!("model-{number:05}-of-{count:05}.safetensors");
        save(&shard.iter().cloned().collect(), &folder.join(&file)).unwrap();
        shard.iter().for_each(|(name, _)| index["weight_map"][name] = json!(file));
    }
    index
}

/// Two shards, and their index as `edit` leaves it.
fn sharded(edit: impl FnOnce(&mut Value)) -> TempDir {
    let folder = llama().write();
    fs::remove_file(folder.path().join("model.safetensors")).unwrap();
    let mut index = write_shards(folder.path(), 2);
    edit(&mut index["weight_map"]);
    fs::write(folder.path().join(INDEX), index.to_string()).unwrap();
    folder
}

#[track_caller]
fn assert_refused(folder: &TempDir, words: &[&str]) {
    assert_mentions(&error(folder), words);
    assert_mentions(&format!("{:#}", llama().load().checkpoint.successor(folder.path()).err().unwrap()), words);
}

#[test]
fn files_of_other_names_and_an_index_without_shards_are_no_second_save() {
    let folder = sharded(|_| ());
    for other in ["consolidated.safetensors", "model.fp32-00001-of-00003.safetensors", "._model.safetensors"] {
        fs::write(folder.path().join(other), "never read").unwrap();
    }
    assert_eq!(linears(&load(folder.path()).unwrap())[0].bytes(), llama().tensors[Q].2);

    let single = llama().write();
    fs::copy(folder.path().join(INDEX), single.path().join(INDEX)).unwrap();
    assert_eq!(linears(&load(single.path()).unwrap())[0].bytes(), llama().tensors[Q].2);
}

#[test]
fn one_file_beside_shards_is_refused() {
    let folder = sharded(|_| ());
    save(&llama().tensors, &folder.path().join("model.safetensors")).unwrap();
    let words = ["model.safetensors", "model-00001-of-00002.safetensors", "two saves"];
    assert_refused(&folder, &words);
    fs::remove_file(folder.path().join(INDEX)).unwrap();
    assert_refused(&folder, &words);
}

#[test]
fn shards_of_different_counts_are_refused() {
    let folder = sharded(|_| ());
    write_shards(folder.path(), 3);
    assert_refused(&folder, &["model-00001-of-00003.safetensors", "two saves"]);
    fs::remove_file(folder.path().join(INDEX)).unwrap();
    assert_refused(&folder, &["-of-00002", "-of-00003", "two saves"]);
}

#[test]
fn an_index_that_disagrees_with_its_shards_is_refused() {
    let first = "model-00001-of-00002.safetensors";
    assert_refused(&sharded(|places| places[Q] = json!(first)), &[INDEX, Q, first]);
    assert_refused(&sharded(|places| places["extra"] = json!(first)), &[INDEX, "extra", first]);
    assert_refused(&sharded(|places| _ = places.as_object_mut().unwrap().remove(Q)), &[INDEX, "lacks", Q]);
    assert_refused(&sharded(|places| places[Q] = json!("a.safetensors")), &["a.safetensors is missing"]);
}

#[test]
fn a_tensor_in_two_files_is_refused() {
    let folder = sharded(|_| ());
    save(&llama().tensors, &folder.path().join("model-00001-of-00002.safetensors")).unwrap();
    assert_refused(&folder, &["-00001-of-", "-00002-of-", "two saves"]);
}

#[test]
fn a_save_over_the_served_one_counts_only_once_every_shard_is_new() {
    let folder = sharded(|_| ());
    let crate::Model { checkpoint: served, program, .. } = load(folder.path()).unwrap();
    let touch = |number| {
        let path = folder.path().join(format!("model-0000{number}-of-00002.safetensors"));
        fs::File::options().write(true).open(path).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
    };
    crate::check_unchanged(&program).unwrap();
    touch(1);
    assert_mentions(&crate::check_unchanged(&program).unwrap_err().to_string(), &["model-00001-", "written to"]);
    // However the folder is spelled, and also after weights from another one.
    let respelled = folder.path().join("..").join(folder.path().file_name().unwrap());
    let (later, _) = served.successor(llama().write().path()).unwrap();
    for (served, path) in [(&served, folder.path()), (&served, &respelled), (&later, folder.path())] {
        let refusal = format!("{:#}", served.successor(path).err().unwrap());
        assert_mentions(&refusal, &["00001-of-00002.safetensors is new", "two saves"]);
    }
    touch(2);
    assert!(!served.successor(folder.path()).unwrap().0.has_same_files(&served));
}

#[test]
fn nan_or_infinity_in_any_weight_is_refused_by_name() {
    for (name, (_, shape, _)) in llama().tensors {
        let count = shape.iter().product();
        for (bad, at) in [(f32::NAN, 0), (f32::NEG_INFINITY, count - 1)] {
            let tensor = floats(&shape, (0..count).map(|index| if index == at { bad } else { 1.0 }));
            assert_mentions(&llama().with(&name, tensor).error(), &[&name, "NaN or infinity"]);
        }
    }
    let (scale, mut codes) = (format!("{Q}_scale"), fp8_ones(&[128, 128]));
    let fp8 = |codes: &Stored, value| llama().with(Q, codes.clone()).with(&scale, floats(&[], [value])).write();
    assert_refused(&fp8(&codes, f32::INFINITY), &[&scale, "NaN or infinity"]);
    codes.2[5000] = 0xff;
    assert_refused(&fp8(&codes, 1.0), &[Q, "NaN or infinity"]);
}

#[test]
fn nan_is_found_at_the_end_of_a_tensor_that_takes_several_tasks() {
    let vocab = 66_000;
    let mut bytes = vec![0; 2 * vocab * 128];
    bytes[2 * vocab * 128 - 2..].copy_from_slice(&[0xc0, 0x7f]);
    let checkpoint = Checkpoint::new(json!({"vocab_size": vocab, "tie_word_embeddings": true}));
    let name = "model.embed_tokens.weight";
    assert_mentions(
        &checkpoint.without("lm_head.weight").with(name, (Dtype::BF16, vec![vocab, 128], bytes)).error(),
        &[name, "NaN"],
    );
}

#[cfg(unix)]
#[test]
fn weights_that_are_read_while_their_file_is_truncated_fail_the_load_even_if_it_is_restored() {
    let folder = llama().write();
    let path = folder.path().join("model.safetensors");
    let (bytes, modified) = (fs::read(&path).unwrap(), path.metadata().unwrap().modified().unwrap());
    let model = load(folder.path()).unwrap();
    let file = fs::File::create(&path).unwrap();
    model.checkpoint.digest(&model.program);
    fs::write(&path, bytes).unwrap();
    file.set_modified(modified).unwrap();
    let refusal = crate::check_unchanged(&model.program).unwrap_err().to_string();
    assert_mentions(&refusal, &["model.safetensors", "written to"]);
    crate::check_unchanged(&load(folder.path()).unwrap().program).unwrap();
}
