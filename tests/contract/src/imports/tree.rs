//! A crate's source files, and which of them each one imports.

use std::collections::{BTreeMap, BTreeSet};

use super::scan::{Path, Source};

/// A file's module, such as `["heap", "plan"]`. It is empty for `lib.rs`.
pub type Module = Vec<String>;

/// More steps than any real chain of re-exports takes. It ends the search in `use name;`, and in
/// globs that import each other.
const MAX_STEPS: usize = 6;

pub struct Tree {
    files: BTreeMap<Module, (String, Source)>,
}

pub struct Import<'a> {
    pub file: &'a str,
    pub from: &'a Module,
    pub path: &'a Path,
    /// The first top-level module on the way, even if it only re-exports the name.
    pub through: Option<String>,
    /// The file that defines the name.
    pub to: Module,
}

/// Where a path leads.
struct Target {
    through: Option<String>,
    file: Module,
    /// The path names the file's module itself, and not an item in it.
    is_module: bool,
}

impl Tree {
    /// Takes each file's name, relative to `src/`, and its text.
    pub fn new<'a>(files: impl IntoIterator<Item = (&'a str, &'a str)>) -> Self {
        let file = |(name, text): (&str, &str)| {
            let stem = name.trim_end_matches(".rs").trim_end_matches("/mod");
            let module = stem.split('/').filter(|_| stem != "lib").map(String::from).collect();
            (module, (name.to_owned(), Source::scan(text)))
        };
        Self { files: files.into_iter().map(file).collect() }
    }

    pub fn top_level_modules(&self) -> impl Iterator<Item = &str> {
        self.files.keys().filter(|module| module.len() == 1).map(|module| module[0].as_str())
    }

    /// The paths that lead from one file to another: for each way there, the first.
    pub fn imports(&self) -> Vec<Import<'_>> {
        let mut imports = Vec::new();
        for (from, (file, source)) in &self.files {
            let mut seen = BTreeSet::new();
            for path in source.uses.iter().chain(&source.mentions) {
                let Some(target) = self.resolve(from, path, MAX_STEPS) else { continue };
                // Outside a `use` no path ends at a module, but a variable may have a module's name.
                let is_variable = target.is_module && !source.uses.contains(path);
                let way = (target.through.clone(), target.file.clone());
                if !is_variable && target.file != *from && seen.insert(way) {
                    imports.push(Import {
                        file,
                        from,
                        path,
                        through: target.through,
                        to: target.file,
                    });
                }
            }
        }
        imports
    }

    /// `None` for a path that does not start in this crate.
    fn resolve(&self, from: &Module, path: &[String], steps: usize) -> Option<Target> {
        let mut target = Target::module(from.clone());
        let mut through = None;
        for (index, name) in path.iter().enumerate() {
            let here = &target.file;
            target = match name.as_str() {
                "crate" => Target::module(Vec::new()),
                "super" => Target::module(here.split_last()?.1.to_vec()),
                "self" => target,
                _ if index == 0 => self.look_up(here, name, steps)?,
                // Only a folder's own file, such as `mod.rs`, is looked through.
                _ => (self.is_folder(here).then(|| self.look_up(here, name, steps)).flatten())
                    .unwrap_or_else(|| Target::item_in(here)),
            };
            through = through.or(target.through.take()).filter(|top| from.first() != Some(top));
            if !target.is_module {
                break;
            }
        }
        Some(Target { through, ..target })
    }

    /// What a name means in a module.
    fn look_up(&self, module: &Module, name: &String, steps: usize) -> Option<Target> {
        let (source, steps) = (&self.files[module].1, steps.checked_sub(1)?);
        let child = [&module[..], std::slice::from_ref(name)].concat();
        if self.files.contains_key(&child) {
            Some(Target::module(child))
        } else if source.defined.contains(name) {
            Some(Target::item_in(module))
        } else if let Some(path) = source.imported.get(name) {
            self.resolve(module, path, steps)
        } else {
            let globs = source.globs.iter().filter_map(|glob| self.resolve(module, glob, steps));
            globs
                .filter(|glob| glob.is_module)
                .find_map(|glob| self.look_up(&glob.file, name, steps))
        }
    }

    fn is_folder(&self, module: &Module) -> bool {
        self.files.keys().any(|other| other.len() > module.len() && other.starts_with(module))
    }
}

impl Target {
    fn module(file: Module) -> Self {
        Self { through: file.first().cloned(), file, is_module: true }
    }

    fn item_in(file: &Module) -> Self {
        Self { is_module: false, ..Self::module(file.clone()) }
    }
}
