//! MPI's collectives on Sinew, by its profiling interface. `docs/mpi.md` is its manual.
//!
//! It defines each collective under its `MPI_` and its `PMPI_` name, so it is reached from every Fortran binding, and
//! from any other profiling tool. One set of functions serves the binary interfaces of both Open MPI and MPICH, since
//! a handle of either is passed in one word.
//!
//! Whether a call runs on Sinew is decided only from what MPI makes all its ranks share: the communicator, a
//! reduction's type and operation, and the bytes in a block. Any other call is passed on to the MPI.
//!
//! No MPI function is called while Sinew's lock is held. Every `unsafe` function asks for what the MPI standard does of
//! the arguments that it is passed.

#![allow(unsafe_op_in_unsafe_fn, reason = "each function is a caller's pointers from end to end")]

mod abi;
mod arguments;
mod communicator;
mod datatype;
mod exports;
mod loader;
mod narrow;
mod operation;
mod process;
mod request;
mod stage;
