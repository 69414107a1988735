//! What is kept of a model, to fit adapters to it once its weights are gone.

use std::collections::{BTreeMap, HashMap};

use rayon::prelude::*;
use tokmill_program::{Program, Weight};

use crate::config::TensorNames;
use crate::layers::{Role, Target};

/// What a decoder's names start with in transformers' text models and multimodal wrappers, and without a head. An
/// adapter that was trained on one of them fits the others.
const ROOTS: [&str; 5] = ["model.language_model.", "language_model.model.", "language_model.", "model.", ""];

/// The rows of a table that one task hashes.
const HASHED_ROWS: usize = 1024;

pub struct BaseModel {
    /// The longest first.
    roots: Vec<&'static str>,
    /// By their modules' names, without a root. A module's parameters are in transformers' order.
    modules: HashMap<String, Vec<Target>>,
    /// The hashes of the tables and the head, by their targets' names.
    hashes: BTreeMap<String, blake3::Hash>,
}

impl BaseModel {
    /// This reads the whole of the embedding and the head.
    pub(crate) fn new(names: &TensorNames, targets: &[Target], program: &Program) -> Self {
        let mut roots = [names.roots, &ROOTS].concat();
        roots.sort_by_key(|root| std::cmp::Reverse(root.len()));
        let mut base = Self { roots, modules: HashMap::new(), hashes: BTreeMap::new() };
        let mut by_weight = HashMap::new();
        for target in targets {
            if matches!(target.role, Role::Table | Role::Head) {
                let weight = program[target.parts[0].site.op].matrices()[0];
                base.hashes.insert(target.name.clone(), *by_weight.entry(&weight.name).or_insert_with(|| hash(weight)));
            }
            let (module, _) = target.name.rsplit_once('.').expect("a parameter has a module");
            let parameters = base.modules.entry(base.without_root(module).into()).or_default();
            if parameters.iter().all(|known| known.name != target.name) {
                parameters.push(target.clone());
            }
        }
        base
    }

    fn without_root<'a>(&self, name: &'a str) -> &'a str {
        self.roots.iter().find_map(|root| name.strip_prefix(root)).unwrap_or(name)
    }

    /// A module's name under each root.
    pub(super) fn aliases(&self, module: &str) -> Vec<String> {
        self.roots.iter().map(|root| format!("{root}{}", self.without_root(module))).collect()
    }

    /// A module's parameters, and its index if it belongs to one expert.
    pub(super) fn parameters(&self, module: &str) -> (&[Target], Option<usize>) {
        let module = self.without_root(module);
        let of_expert = || {
            let (expert, projection) = module.rsplit_once('.')?;
            let (experts, index) = expert.rsplit_once('.')?;
            Some((&self.modules.get(&format!("{experts}.*.{projection}"))?[..], Some(index.parse().ok()?)))
        };
        self.modules.get(module).map(|found| (&found[..], None)).or_else(of_expert).unwrap_or_default()
    }

    /// Whether a table or the head has these values, once both are rounded to bf16.
    pub(super) fn has_values(&self, target: &Target, weight: &Weight) -> bool {
        self.hashes.get(&target.name) == Some(&hash(weight))
    }
}

fn hash(weight: &Weight) -> blake3::Hash {
    let of_rows = |first: usize| {
        let rows = first..weight.rows.min(first + HASHED_ROWS);
        let hash = blake3::hash(bytemuck::cast_slice(&weight.bf16_values(rows.clone())));
        weight.evict_rows(rows);
        *hash.as_bytes()
    };
    let hashes: Vec<_> = (0..weight.rows).into_par_iter().step_by(HASHED_ROWS).map(of_rows).collect();
    blake3::hash(hashes.as_flattened())
}
