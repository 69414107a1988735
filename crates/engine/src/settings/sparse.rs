//! Which sparse policies an engine has, and how a request chooses among them.

use anyhow::{Context, ensure};
use tokmill_policy::Script;
use tokmill_program::Program;
use tokmill_runtime::sparse::{Budget, Sparse, Sparsity};

use crate::error::Error;

/// 64 pages in all. docs/sparse.md has the measurements behind these.
const TOP_K: usize = 61;
const FIRST: usize = 1;
const LAST: usize = 2;
const DENSE_LAYERS: [usize; 2] = [0, 1];

/// A request's unset settings are the engine's, and the engine's have defaults.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SparseSettings {
    pub policy: Option<String>,
    pub top_k: Option<usize>,
    pub first: Option<usize>,
    pub last: Option<usize>,
    pub ratio: Option<f64>,
    /// Add what was kept to each token's logprobs.
    pub report: bool,
}

impl SparseSettings {
    /// `first` and `last`, or their defaults.
    pub fn ends(&self) -> [usize; 2] {
        [self.first.unwrap_or(FIRST), self.last.unwrap_or(LAST)]
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Attend {
    /// With the engine's first policy, if it has any.
    #[default]
    AsUsual,
    Densely,
    Sparsely(SparseSettings),
}

#[derive(Clone, Debug, Default)]
pub struct SparseConfig {
    /// Built-in names or files. The first is the default.
    pub policies: Vec<String>,
    pub settings: SparseSettings,
    pub dense_layers: Option<Vec<usize>>,
}

impl SparseConfig {
    /// Reads the scripts, and traces them for the model.
    pub(crate) fn load(&self, program: &Program, context: usize) -> anyhow::Result<Sparsity> {
        if self.policies.is_empty() {
            let unused = self.settings == SparseSettings::default() && self.dense_layers.is_none();
            ensure!(unused, "the --sparse flags need a policy; add --sparse-policy");
            return Ok(Sparsity::default());
        }
        let shapes: Vec<_> = program.attentions().collect();
        let outside = self.dense_layers.iter().flatten().find(|&&layer| layer >= shapes.len());
        if let Some(layer) = outside {
            anyhow::bail!("--sparse-dense-layers has {layer}, but the model's layers are 0 to {}", shapes.len() - 1);
        }
        let dense_layers = self.dense_layers.clone().unwrap_or(DENSE_LAYERS.into());
        let mut sparsity = Sparsity { policies: Vec::new(), dense_layers };
        let is_sparse = |layer: &usize| !sparsity.keeps_dense(*layer, &shapes[*layer]);
        let shape = (0..shapes.len()).find(is_sparse).map(|layer| shapes[layer]).context(
            "no layer would be sparse: each has a sliding window or is among --sparse-dense-layers (0,1 by default)",
        )?;
        for name_or_file in &self.policies {
            let policy = Script::find(name_or_file)?.trace(&shape, context)?;
            let is_new = sparsity.policies.iter().all(|other| other.name != policy.name);
            ensure!(is_new, "two sparse policies are named {:?}; rename or leave out {name_or_file}", policy.name);
            sparsity.policies.push(policy);
        }
        let usual = self.resolve(&sparsity, &Attend::AsUsual)?;
        let dense_up_to = (0..context).find(|&at| usual.as_ref().is_some_and(|usual| usual.kept(0, at).is_some()));
        let policy = sparsity.policies[0].name.as_str();
        let tokens = dense_up_to.unwrap_or(context);
        tracing::info!(policy, "sparse attention is on; by default a request is dense for its first {tokens} tokens");
        Ok(sparsity)
    }

    pub(crate) fn resolve(&self, sparsity: &Sparsity, attend: &Attend) -> Result<Option<Sparse>, Error> {
        let usual = &self.settings;
        let policies = &sparsity.policies;
        let own = match attend {
            Attend::Sparsely(own) => own,
            Attend::AsUsual if !policies.is_empty() => usual,
            _ => return Ok(None),
        };
        let invalid = |message: String| Error::invalid("sparse", message);
        let found = policies.iter().position(|policy| own.policy.as_ref().is_none_or(|name| *name == policy.name));
        let index = found.ok_or_else(|| {
            let names: Vec<_> = policies.iter().map(|policy| &policy.name).collect();
            invalid(format!("that sparse policy is not loaded; the server's --sparse-policy flags gave it {names:?}"))
        })?;
        let [usual_first, usual_last] = usual.ends();
        let first = own.first.unwrap_or(usual_first);
        let last = own.last.unwrap_or(usual_last);
        if first.min(last) == 0 {
            return Err(invalid(format!("sparse first is {first} and last is {last}; each must be at least 1")));
        }
        let budget = match (own.top_k.or(usual.top_k), own.ratio.or(usual.ratio), &policies[index].budget) {
            (_, Some(ratio), _) if !(0.0..=1.0).contains(&ratio) => {
                return Err(invalid(format!("sparse ratio is {ratio}; it must be from 0 to 1")));
            }
            (None, None, Some(table)) => Budget::Table(table.clone()),
            (top_k, ratio, _) => Budget::Formula { top_k: top_k.unwrap_or(TOP_K), ratio: ratio.unwrap_or(0.0) },
        };
        let stateful = !policies[index].states.is_empty();
        Ok(Some(Sparse { policy: index, stateful, first, last, budget, report: own.report }))
    }
}
