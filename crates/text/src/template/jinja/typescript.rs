//! Tools as Harmony declares them, in a likeness of TypeScript. Every oddity here is one of `openai-harmony`'s, and so
//! what gpt-oss was trained on.

use std::collections::HashSet;

use minijinja::Error;
use serde_json::Value;

use super::arguments::invalid;
use super::layout::{check_added, total_depth};

const INDENT: &str = "    ";
/// Goes before each variant of a `oneOf`.
const BAR: &str = " | ";

pub fn functions(tools: &minijinja::Value) -> Result<String, Error> {
    let tools = serde_json::to_value(tools).map_err(|error| invalid(error.to_string()))?;
    check_added(INDENT.len() * total_depth(&tools, 0))?;
    let mut writer = Writer::default();
    writer.add(["namespace functions {\n\n"]);
    for tool in list(&tools) {
        let function = tool.get("function").unwrap_or(tool);
        function["description"].as_str().unwrap_or_default().lines().for_each(|line| writer.comment("", line));
        writer.add(["type ", function["name"].as_str().ok_or_else(|| invalid("a tool needs a name"))?, " = ("]);
        if !function["parameters"].is_null() {
            writer.add(["_: "]);
            writer.schema(&function["parameters"], "");
        }
        writer.add([") => any;\n\n"]);
    }
    writer.add(["} // namespace functions"]);
    Ok(writer.text)
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn strings(value: &Value) -> impl Iterator<Item = &str> {
    list(value).iter().filter_map(Value::as_str)
}

fn type_name(name: &str) -> &str {
    if name == "integer" { "number" } else { name }
}

/// The remark on a schema's default. `is_in_property` is false for a `oneOf` that is not itself a property.
fn default_of(schema: &Value, is_in_property: bool) -> Option<String> {
    Some(match schema.get("default")? {
        Value::String(text) if list(&schema["enum"]).is_empty() => format!("default: \"{text}\""),
        Value::String(text) if is_in_property => format!("default: {text}"),
        Value::Number(number) => format!("default: {}", number.to_string().replace("e+", "e")),
        other => format!("default: {other}"),
    })
}

#[derive(Default)]
struct Writer {
    text: String,
}

impl Writer {
    fn add<const N: usize>(&mut self, parts: [&str; N]) {
        self.text.extend(parts);
    }

    fn comment(&mut self, indent: &str, text: &str) {
        self.add([indent, "// ", text, "\n"]);
    }

    fn schema(&mut self, schema: &Value, indent: &str) {
        if let Some(variants) = schema["oneOf"].as_array() {
            for variant in variants {
                self.add(["\n"]);
                self.variant(variant, indent, variant["description"].as_str(), false);
            }
            return;
        }
        let types: Vec<_> = strings(&schema["type"]).map(type_name).collect();
        let choices: Vec<_> = strings(&schema["enum"]).map(|choice| format!("\"{choice}\"")).collect();
        match schema["type"].as_str().map(type_name) {
            Some("object") => self.object(schema, indent),
            Some("array") if schema.get("items").is_some() => {
                self.schema(&schema["items"], indent);
                self.add(["[]"]);
            }
            Some("array") => self.add(["Array<any>"]),
            Some("string") if !choices.is_empty() => self.add([&choices.join(BAR)]),
            Some(name @ ("string" | "number" | "boolean")) => self.add([name]),
            None if !types.is_empty() => self.add([&types.join(BAR)]),
            _ => self.add(["any"]),
        }
    }

    fn schema_or_null(&mut self, schema: &Value, indent: &str) {
        let start = self.text.len();
        self.schema(schema, indent);
        if schema["nullable"] == true && !self.text[start..].contains("null") {
            self.add([BAR, "null"]);
        }
    }

    fn variant(&mut self, variant: &Value, indent: &str, description: Option<&str>, is_in_property: bool) {
        self.add([indent, BAR]);
        self.schema_or_null(variant, &format!("{indent}{}", " ".repeat(BAR.len())));
        let default = default_of(variant, is_in_property);
        let remarks: Vec<_> = description.into_iter().chain(default.as_deref()).collect();
        if !remarks.is_empty() {
            self.add([" // ", &remarks.join(" ")]);
        }
    }

    fn object(&mut self, schema: &Value, indent: &str) {
        if let Some(description) = schema["description"].as_str() {
            self.comment(indent, description);
        }
        self.add(["{\n"]);
        let required: HashSet<_> = strings(&schema["required"]).collect();
        for (name, property) in schema["properties"].as_object().into_iter().flatten() {
            let label = format!("{indent}{name}{}:", if required.contains(name.as_str()) { "" } else { "?" });
            self.introduce(property, indent);
            match property["oneOf"].as_array() {
                Some(variants) => self.choice(&label, property, variants, indent),
                None => self.property(&label, property, indent),
            }
        }
        self.add([indent, "}"]);
    }

    /// The comments above a property.
    fn introduce(&mut self, property: &Value, indent: &str) {
        if let Some(title) = property["title"].as_str() {
            self.comment(indent, title);
            self.add([indent, "//\n"]);
        }
        if let Some(description) = property["description"].as_str().filter(|_| property.get("oneOf").is_none()) {
            self.comment(indent, description);
        }
        if !list(&property["examples"]).is_empty() {
            self.comment(indent, "Examples:");
            strings(&property["examples"]).for_each(|example| self.comment(indent, &format!("- \"{example}\"")));
        }
    }

    fn property(&mut self, label: &str, property: &Value, indent: &str) {
        self.add([label, " "]);
        self.schema_or_null(property, &format!("{indent}{INDENT}"));
        self.add([","]);
        if let Some(default) = default_of(property, true).filter(|_| property.get("oneOf").is_none()) {
            self.add([" // ", &default]);
        }
        self.add(["\n"]);
    }

    /// A property with a `oneOf`.
    fn choice(&mut self, label: &str, property: &Value, variants: &[Value], indent: &str) {
        let description = property["description"].as_str();
        let above = description.filter(|&text| property["oneOf"][0]["description"] != text);
        for remark in above.into_iter().chain(default_of(property, true).as_deref()) {
            self.comment(indent, remark);
        }
        self.add([label, "\n"]);
        for (index, variant) in variants.iter().enumerate() {
            let own = variant["description"].as_str();
            let is_shown = own != description && (index > 0 || above.is_none());
            self.variant(variant, indent, own.filter(|_| is_shown), true);
            self.add(["\n"]);
        }
        self.add([indent, ",\n"]);
    }
}
